"""Typed settings: the one source of flags, YAML keys and --help. Sections are only for grouping; names are flat."""

import sys
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


Strings = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Numbers = Annotated[tuple[float, ...], BeforeValidator(_as_list)]
Share = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, protected_namespaces=()
    )


class Model(Section):
    """The model"""

    model: str = ""
    """A Hugging Face hub id or folder."""
    model_overrides: dict[str, Any] = {}
    """Changes to its config.json, for the trainer, the engine and the export alike, such as
    '{rope_scaling: {rope_type: yarn, factor: 4.0}}'."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto is bfloat16 on a GPU and float32 on a CPU. Master weights and gradients are always float32."""
    freeze_router: bool = False
    """Don't train the routers of a MoE model."""
    router_replay: bool = False
    """On completion tokens, train with the experts that the sampler chose."""
    lora_rank: NonNegativeInt = 0
    """Train low-rank adapters and nothing else; 0 trains the whole model."""
    lora_alpha: PositiveFloat | None = None
    """An adapter is scaled by alpha / rank. Default: twice the rank."""
    quantize: Literal["fp8", "nvfp4"] | None = None
    """Train, sample and export with weights quantized by ModelOpt."""
    fp8: bool = False
    """Do the trainer's matrix products in FP8. Needs Transformer Engine."""


class Data(Section):
    """Data"""

    data: str = "builtin:arithmetic"
    """The prompts: a JSON Lines, JSON, Parquet, CSV or TSV file, a folder, a glob, or a hub data set as
    OWNER/NAME[:CONFIG][@SPLIT]."""
    prompt_column: str | None = None
    """Default: prompt, messages, question, problem, input, instruction or query."""
    answer_column: str | None = None
    """Default: reward_model.ground_truth, answer, ground_truth, solution, output and the like."""
    encoding: str | None = None
    """Of text files. Default: UTF-8, UTF-16 or Windows-1252, whichever the file is."""
    prompt_template: str | None = None
    """Text in which {prompt} and {COLUMN} are filled in."""
    chat_template: bool = True
    """Wrap prompts in the tokenizer's chat template, if it has one."""
    chat_template_args: dict[str, Any] = {}
    """Such as '{enable_thinking: false}'."""
    system_prompt: str | None = None
    """Put before every prompt that has no system message of its own."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are dropped and counted. Default: 1024, or less to fit the context."""


class Rewards(Section):
    """Rewards"""

    reward: Strings = ("math",)
    """One or more of: math, exact, choice, format, FILE.py:FUNCTION."""
    format_pattern: str = r"(<think>)?.+</think>.+"
    """The regular expression that the format reward looks for."""
    reward_weights: Numbers = ()
    """One for each reward. Default: all 1."""
    reward_timeout: PositiveFloat = 30
    """Seconds that one call of a reward may take."""
    reward_workers: PositiveInt = 1
    """Processes that score completions, on each rank."""
    max_reward_failures: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The run stops when more than this share of a step's completions can't be scored."""


class Sampling(Section):
    """Sampling"""

    prompts_per_step: PositiveInt = 8
    """Prompts in a step, over all ranks."""
    group_size: PositiveInt = 8
    """Completions of each prompt."""
    max_new_tokens: PositiveInt | None = None
    """The longest completion. Default: 1024, or less to fit the context."""
    temperature: NonNegativeFloat = 1.0
    """Of the sampler, and of the trainer's log-probs."""
    top_p: Share = 1.0
    """Below 1, the importance correction is turned off."""
    top_k: NonNegativeInt = 0
    """Above 0, the importance correction is turned off."""
    stop: Strings = ()
    """Strings that end a completion. They stay in it."""
    max_total_tokens: PositiveInt | None = None
    """A limit on a prompt and its completion together."""
    seed: NonNegativeInt = 0
    """Fixes the order of the data and every sample."""

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0


class Evaluation(Section):
    """Evaluation"""

    eval_data: Strings = ()
    """One or more sets of held-out prompts, each as DATA or NAME=DATA. Default: rows set aside from --data."""
    eval_every: NonNegativeInt | None = None
    """Steps between evaluations; 0 for none. Default: 10 with --eval-data, and otherwise 0."""
    eval_rows: PositiveInt | None = None
    """Use only so many rows of each set. Default: all; of --data, a tenth and at most 128."""
    eval_samples: PositiveInt = 1
    """Completions of each prompt: the k of pass@k."""
    eval_temperature: NonNegativeFloat | None = None
    """0 is greedy. Default: --temperature."""
    eval_top_p: Share | None = None
    """Default: --top-p."""
    eval_max_new_tokens: PositiveInt | None = None
    """Default: --max-new-tokens."""


class Optimization(Section):
    """The optimizer"""

    optimizer: Literal["adam", "muon"] = "adam"
    """muon is for the layers' matrices, and leaves the rest to Adam. Both take the same learning rates."""
    lr: NonNegativeFloat = 1e-6
    """The learning rate."""
    warmup_steps: NonNegativeInt = 0
    """The rate rises linearly over these."""
    lr_decay: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up, until --steps."""
    min_lr_share: Annotated[float, Field(ge=0, le=1)] = 0
    """The share of --lr that the decay ends at."""
    adam_beta1: Beta = 0.9
    """Decay of the first moment."""
    adam_beta2: Beta = 0.999
    """Decay of the second moment."""
    adam_eps: PositiveFloat = 1e-8
    """Added to the root of the second moment."""
    weight_decay: NonNegativeFloat = 0
    """Decoupled, and only of matrices."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm."""


class Objective(Section):
    """The objective"""

    loss: Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo", "sapo"] = "dapo"
    """Sets the surrogate, and the defaults of the next four flags: see docs/objectives.md."""
    clip_low: NonNegativeFloat | None = None
    """The ratio is clipped at 1 minus this."""
    clip_high: NonNegativeFloat | None = None
    """And at 1 plus this."""
    aggregation: Literal["token", "sequence", "constant"] | None = None
    """A mean over tokens, a mean of completions' means, or a sum over completions x --max-new-tokens."""
    scale_advantages: bool | None = None
    """Divide by the standard deviation of the group's rewards."""
    baseline: Literal["mean", "leave_one_out"] = "mean"
    """What a reward is compared with."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Where the advantage is negative, the ratio counts only up to this."""
    kl_coef: NonNegativeFloat = 0
    """The weight of the KL term, against the model that the run started from."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """Of the KL term."""
    entropy_coef: NonNegativeFloat = 0
    """The weight of the entropy bonus."""
    correction: Literal["truncate", "mask", "none"] = "truncate"
    """Tokens are weighted by trainer's / sampler's probability. Out of bounds, the weight is clamped, or is 0."""
    correction_level: Literal["token", "sequence"] = "token"
    """Whose probability."""
    correction_min: NonNegativeFloat = 0
    """The weight's lower bound."""
    correction_max: PositiveFloat = 2
    """Its upper bound."""
    updates_per_step: PositiveInt = 1
    """The step's groups are divided among this many updates."""
    dynamic_sampling: NonNegativeInt = 0
    """Up to this many more rounds of prompts, to replace groups whose rewards are all equal."""
    overlong_tokens: NonNegativeInt = 0
    """A completion that reaches into the last so many of --max-new-tokens is penalized."""
    overlong_penalty: NonNegativeFloat = 1
    """The penalty at --max-new-tokens."""


class Parallelism(Section):
    """Layout (ranks that are left over are data-parallel)"""

    tp: PositiveInt = 1
    """Tensor parallelism, with sequence parallelism."""
    pp: PositiveInt = 1
    """Pipeline parallelism."""
    cp: PositiveInt = 1
    """Context parallelism."""
    ep: PositiveInt = 1
    """Expert parallelism."""
    etp: PositiveInt = 1
    """Tensor parallelism within each expert."""
    rollout_tp: PositiveInt | None = None
    """Ranks in each vLLM replica. Default: 1 on a CPU, --tp on GPUs."""
    recompute: Literal["none", "selective", "full"] = "none"
    """Recompute activations in the backward pass, to save memory."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens that a rank trains on at once. Default: as many as the memory plan allows, up to 768 on a CPU."""
    memory_check: bool = True
    """Refuse a layout that the memory plan says can't fit."""


class Libraries(Section):
    """The libraries"""

    share_prompts: bool = True
    """Put what a group's samples begin with through the trainer once. The gradient is the same."""
    skip_zero_advantages: bool = True
    """Leave samples that add nothing to the gradient out of the training pass."""
    offload: bool | None = None
    """Keep the trainer's state on the host while the engine generates. Default: on a GPU."""
    rollout_fp8: bool = False
    """Sample from an FP8 copy of the policy. GPUs only."""
    vllm_args: dict[str, Any] = {}
    """More engine arguments, such as '{enforce_eager: true}'."""
    megatron_args: dict[str, Any] = {}
    """More fields of TransformerConfig, such as '{moe_token_dispatcher_type: flex}'."""
    collective_timeout: PositiveFloat = 7200
    """Seconds after which a collective fails. The watchdog should come first, since it names the cause."""


class Run(Section):
    """The run"""

    output: str | None = None
    """The run folder. If it holds a run, that run resumes. Default: a new folder under runs/."""
    steps: NonNegativeInt | None = None
    """Default: 100, or all the files of --rollouts."""
    epochs: PositiveFloat | None = None
    """In place of --steps: as many steps as draw each prompt so often."""
    rollouts: str | None = None
    """Train on the saved rollouts in this folder, one file a step, without vLLM."""
    resume_from: str | None = None
    """A checkpoint of another run to branch from, if --output has none of its own."""
    save_every: NonNegativeInt = 10
    """Steps between checkpoints; 0 for none. The last step is saved too."""
    keep_last: PositiveInt = 3
    """Keep this many of the latest checkpoints. The best by evaluation is kept too."""
    keep_every: NonNegativeInt = 0
    """Also keep each checkpoint whose step is a multiple of this."""
    keep_rollouts: NonNegativeInt = 1000
    """Keep the rollouts of this many of the latest steps."""
    time_limit: str | None = None
    """Save and stop after this long: 90s, 30m, 4h or 3:55:00."""
    stall_timeout: PositiveFloat = 3600
    """Seconds that one phase may take before the watchdog ends the job."""
    max_gap: PositiveFloat = 1.05
    """Warn when train/token_mult_prob_error is above this."""
    max_skipped_updates: PositiveInt = 3
    """Stop after this many non-finite gradients in a row."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project."""
    profile: PositiveInt | None = None
    """Write a torch trace of this step, and the allocation sites that grew from it to the end, to profile/."""


class Settings(Section):
    model: Model = Model()
    data: Data = Data()
    rewards: Rewards = Rewards()
    sampling: Sampling = Sampling()
    evaluation: Evaluation = Evaluation()
    objective: Objective = Objective()
    optimization: Optimization = Optimization()
    layout: Parallelism = Parallelism()
    libraries: Libraries = Libraries()
    run: Run = Run()

    @staticmethod
    def of(values: dict[str, Any]) -> "Settings":
        nested = {name: {k: v for k, v in values.items() if SECTION_OF[k] == name} for name in SECTIONS}
        return Settings.model_validate(nested)

    def flat(self) -> dict[str, Any]:
        values = {key: value for section in self.model_dump(mode="json").values() for key, value in section.items()}
        return {k: v[0] if isinstance(v, list) and len(v) == 1 else v for k, v in values.items()}

    @property
    def longest(self) -> int:
        """Tokens of a prompt and its completion, in training or in evaluation, once the lengths are set."""
        prompt, s = self.data.max_prompt_tokens or 0, self.sampling
        trained = min(prompt + (s.max_new_tokens or 0), s.max_total_tokens or sys.maxsize)
        return max(trained, prompt + (self.evaluation.eval_max_new_tokens or 0))

    def changed(self, **values: Any) -> "Settings":
        return Settings.of(self.flat() | values)


SECTIONS: dict[str, type[Section]] = {name: type(field.default) for name, field in Settings.model_fields.items()}
SECTION_OF = {key: name for name, section in SECTIONS.items() for key in section.model_fields}
