"""The settings as a user gives them: the one source of flags, YAML keys, keywords and --help.

Sections only group the help; names are flat. resolve.py turns these into what the rest of the code reads.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    ValidationError,
)

from grpo.config.secrets import as_recorded
from megatron_bridge.errors import UserError, shown

DEFAULT_FORMAT_PATTERN = r"(<think>)?.+</think>.+"


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return value
    return [value]


# The upper limits are far above any real use, and keep a slip of the finger from filling the memory.
PositiveInt = Annotated[int, Field(gt=0, le=10**12)]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**63)]
Count = Annotated[int, Field(gt=0, le=2**20)]
Strings = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_as_list)]
Numbers = Annotated[tuple[float, ...], BeforeValidator(_as_list)]
SettingsByName = dict[str, dict[Annotated[str, AfterValidator(lambda key: key.replace("-", "_"))], Any]]
Share = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, protected_namespaces=()
    )


class ModelSettings(Section):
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
    lora_rank: Annotated[int, Field(ge=0, le=2**16)] = 0
    """Train low-rank adapters and nothing else; 0 trains the whole model."""
    lora_alpha: PositiveFloat | None = None
    """An adapter is scaled by alpha / rank. Default: twice the rank."""
    lora_experts: bool = False
    """With --lora-rank, give each routed expert of a MoE model adapters too."""
    quantize: Literal["fp8", "nvfp4"] | None = None
    """Train, sample and export with weights quantized by ModelOpt."""
    fp8: bool = False
    """Do the trainer's matrix products in FP8. Needs Transformer Engine."""


class DataSettings(Section):
    """Data"""

    data: Strings = ("builtin:arithmetic",)
    """The prompts: a JSON Lines, JSON, Parquet, CSV or TSV file, a folder, a glob, or a hub data set as
    OWNER/NAME[:CONFIG][@SPLIT]. Several make a mixture, and each may be NAME=DATA: see docs/data.md."""
    data_weights: Numbers = ()
    """A weight for each data set: its share of the prompts. Default: its number of rows."""
    data_settings: SettingsByName = {}
    """A named data set's own rewards, tools, columns or length limits, such as
    '{code: {reward: tests.py:passed, max_new_tokens: 2048}}'."""
    prompt_column: str | None = None
    """The column that has the prompt. Default: prompt, messages, question, problem, input, instruction or query."""
    answer_column: str | None = None
    """The column that rewards get as `answer`. Default: reward_model.ground_truth, answer, ground_truth, solution,
    output and the like."""
    encoding: str | None = None
    """The encoding of text files. Default: UTF-8, UTF-16 or Windows-1252, whichever the file is."""
    prompt_template: str | None = None
    """Text in which {prompt} and {COLUMN} are filled in."""
    chat_template: bool = True
    """Wrap prompts in the tokenizer's chat template, if it has one."""
    chat_template_file: str | None = None
    """A Jinja chat template to use in the place of the tokenizer's. The exported model gets it too."""
    chat_template_args: dict[str, Any] = {}
    """Arguments for the chat template, such as '{enable_thinking: false}'."""
    system_prompt: str | None = None
    """Put before every prompt that has no system message of its own."""
    skip_bad_rows: bool = False
    """Count and skip the rows that would be refused, as in a hub data set that you can't edit."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are dropped and counted. Default: 1024, or less to fit the context."""
    sft: bool = False
    """Supervised training on the data's assistant messages, with no sampling and no reward (docs/objectives.md)."""


class EpisodeSettings(Section):
    """Episodes (docs/agents.md)"""

    tools: Strings = ()
    """Functions that the model may call, each as FILE.py:FUNCTION. They are not sandboxed."""
    env: str | None = None
    """A class whose public methods are tools, as FILE.py:CLASS. Each episode has an instance, as in TRL."""
    agent: str | None = None
    """A function of (row, chat), usually async, that plays an episode, as FILE.py:FUNCTION."""
    max_turns: PositiveInt | None = None
    """The most replies of the model in an episode. Default: no limit."""
    episode_timeout: PositiveFloat = 600
    """Seconds that an episode may spend in your code. Waiting for the model does not count."""
    max_concurrent_episodes: PositiveInt | None = None
    """The most episodes that run at once, over all ranks. Default: all of a step."""
    episode_workers: Annotated[int, Field(gt=0, le=1024)] = 8
    """The most processes that run tools, environments or agents, on each rank."""

    @property
    def specs(self) -> list[str]:
        """All that names users' code. With none, an episode is a single turn."""
        return [spec for spec in (*self.tools, self.env, self.agent) if spec]


class RewardSettings(Section):
    """Rewards"""

    reward: Strings = ("math",)
    """One or more of: math, exact, choice, format, FILE.py:FUNCTION. Or none, which is the default where an --agent or
    an --env gives the reward. A --teacher needs none."""
    format_pattern: str = DEFAULT_FORMAT_PATTERN
    """The regular expression that the format reward looks for."""
    reward_weights: Numbers = ()
    """A weight for each reward, in the sum that is trained on. Default: all 1."""
    reward_timeout: PositiveFloat = 30
    """Seconds that one call of a reward may take."""
    reward_workers: Annotated[int, Field(gt=0, le=1024)] = 1
    """Processes that score completions, on each rank, for each folder of reward files."""
    max_reward_failures: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The run stops when more than this share of a step's episodes fail, or can't be scored."""


class SamplingSettings(Section):
    """Sampling"""

    prompts_per_step: Count = 8
    """Prompts in a step, over all ranks."""
    group_size: Count = 8
    """Completions of each prompt: the G of GRPO, usually 8 to 16."""
    max_new_tokens: PositiveInt | None = None
    """The longest completion, or turn of an episode. Default: 1024, or less to fit the context."""
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature. The trainer takes its log-probs at the same one."""
    top_p: Share = 1.0
    """Nucleus sampling: sample from the fewest likeliest tokens that have this much of the probability."""
    top_k: NonNegativeInt = 0
    """Sample from only so many of the likeliest tokens; 0 for all."""
    match_sampling: bool = False
    """The trainer renormalizes over the tokens that --top-k and --top-p kept, as the sampler did. Needs --top-k."""
    stop: Strings = ()
    """Strings that end a completion. They stay in it."""
    max_total_tokens: PositiveInt | None = None
    """A limit on a prompt and all that follows it. Default with tools, an agent or --sft: the prompt's limit and four
    turns, at least 4096, or less to fit the context."""
    seed: NonNegativeInt = 0
    """Fixes the order of the data and every sample."""


class EvaluationSettings(Section):
    """Evaluation"""

    eval_data: Strings = ()
    """One or more sets of held-out prompts, each as DATA or NAME=DATA. Default: a validation split of --data."""
    eval_every: NonNegativeInt | None = None
    """Steps between evaluations; 0 for none. Default: 10 with --eval-data, and otherwise 0."""
    eval_rows: PositiveInt | None = None
    """Use only so many rows of each set. Default: all; of --data, a tenth and at most 128."""
    eval_reward: Strings = ()
    """The rewards in evaluation. Default: those of --reward; or math, where a --teacher is the only signal."""
    eval_samples: Count = 1
    """Completions of each prompt: the k of pass@k."""
    eval_temperature: NonNegativeFloat | None = None
    """The temperature in evaluation; 0 is greedy. Default: --temperature."""
    eval_top_p: Share | None = None
    """Nucleus sampling in evaluation. Default: --top-p."""
    eval_max_new_tokens: PositiveInt | None = None
    """The longest completion in evaluation. Default: --max-new-tokens."""


class OptimizerSettings(Section):
    """The optimizer"""

    optimizer: Literal["adam", "muon"] = "adam"
    """muon is for the layers' matrices, and leaves the rest to Adam. Both take the same learning rates."""
    lr: NonNegativeFloat = 1e-6
    """The learning rate."""
    warmup_steps: NonNegativeInt = 0
    """The learning rate rises linearly over so many steps."""
    lr_decay: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls from the end of the warm-up until --steps."""
    min_lr_share: Annotated[float, Field(ge=0, le=1)] = 0
    """The share of --lr that the decay ends at."""
    adam_beta1: Beta = 0.9
    """The decay of Adam's first moment."""
    adam_beta2: Beta = 0.999
    """The decay of Adam's second moment."""
    adam_eps: PositiveFloat = 1e-8
    """What Adam adds to the root of its second moment."""
    weight_decay: NonNegativeFloat = 0
    """Decoupled weight decay (AdamW), of matrices only."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm."""


class ObjectiveSettings(Section):
    """The objective"""

    loss: str = "dapo"
    """dapo, grpo, dr_grpo, gspo, cispo, sapo, or your own as FILE.py:FUNCTION. It sets the surrogate, and the defaults
    of the next four flags: see docs/objectives.md."""
    clip_low: NonNegativeFloat | None = None
    """The policy ratio is clipped at 1 minus this: PPO's epsilon, usually 0.2."""
    clip_high: NonNegativeFloat | None = None
    """The policy ratio is clipped at 1 plus this: DAPO's clip-higher, usually 0.28."""
    aggregation: Literal["token", "sequence", "constant"] | None = None
    """A mean over tokens, a mean of completions' means, or a sum over completions x --max-new-tokens."""
    scale_advantages: bool | None = None
    """Divide each advantage by the standard deviation of its group's rewards. Dr. GRPO does not."""
    baseline: Literal["mean", "leave_one_out"] = "mean"
    """What is subtracted from a reward: its group's mean (GRPO), or the mean of the others in its group (RLOO)."""
    advantage: str | None = None
    """Your own function from a group's rewards to its advantages, as FILE.py:FUNCTION."""
    mask_truncated: bool = False
    """Don't train on episodes that reached the length limit: DAPO's overlong filtering. They stay in the baseline."""
    teacher: str | None = None
    """A model to distil, as a hub id or folder. It scores the policy's own tokens: see docs/objectives.md."""
    teacher_coef: NonNegativeFloat = 1
    """A token's advantage gains this x (the teacher's log-prob - the policy's)."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Where the advantage is negative, the ratio counts only up to this: dual-clip PPO's c, usually 3."""
    kl_coef: NonNegativeFloat = 0
    """The weight of the KL term."""
    reference: str | None = None
    """The model that the KL term holds the policy to. Default: the one that the run started from."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """Which of Schulman's estimators the KL term uses. GRPO's paper has k3. k1 takes k2's gradient."""
    entropy_coef: NonNegativeFloat = 0
    """The weight of the entropy bonus."""
    correction: Literal["truncate", "mask", "none"] = "truncate"
    """Importance sampling: a token is weighted by the trainer's probability over the engine's. Outside its bounds,
    the weight is clamped (truncate) or is 0 (mask)."""
    correction_level: Literal["token", "sequence"] = "token"
    """Whether the importance weight is of each token (TIS), or one for all of a completion's tokens."""
    correction_min: NonNegativeFloat = 0
    """The importance weight's lower bound."""
    correction_max: PositiveFloat = 2
    """The importance weight's upper bound: the C of truncated importance sampling."""
    updates_per_step: PositiveInt = 1
    """The step's groups are divided among this many updates."""
    dynamic_sampling: NonNegativeInt = 0
    """Replace groups whose rewards are all equal, from up to this many times --prompts-per-step more prompts."""
    partial_rollouts: bool = False
    """End a step when enough groups are done, and go on with the others under the new weights. This is faster, and
    off-policy: see docs/scheduling.md."""
    max_staleness: NonNegativeInt | None = None
    """With --partial-rollouts, the most steps between the sampling of a token and its training. Default: 8."""
    overlong_tokens: NonNegativeInt = 0
    """A completion that reaches into the last so many of --max-new-tokens is penalized."""
    overlong_penalty: NonNegativeFloat = 1
    """DAPO's overlong penalty for a completion of --max-new-tokens."""


class LayoutSettings(Section):
    """Layout (ranks that are left over are data-parallel)"""

    tp: Count = 1
    """Tensor parallelism, with sequence parallelism."""
    pp: Count = 1
    """Pipeline parallelism."""
    cp: Count = 1
    """Context parallelism."""
    ep: Count = 1
    """Expert parallelism."""
    etp: Count = 1
    """Tensor parallelism within each expert."""
    rollout_tp: Count | None = None
    """Ranks in each vLLM replica. Default: 1 on a CPU, --tp on GPUs."""
    recompute: Literal["none", "selective", "full"] = "none"
    """Recompute activations in the backward pass, to save memory."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens that a rank trains on at once. Default: as many as the memory plan allows, up to 768 on a CPU."""
    memory_check: bool = True
    """Refuse a layout that the memory plan says can't fit."""


class LibrarySettings(Section):
    """The libraries"""

    share_prompts: bool = True
    """Put what a group's samples begin with through the trainer once. The gradient is the same."""
    skip_zero_advantages: bool = True
    """Leave samples that add nothing to the gradient out of the training pass."""
    balance_rollouts: bool = True
    """Replicas take prompts as they have room, and hand long requests to idle ones. The samples are the same."""
    offload: bool | None = None
    """Move every part off the device between its phases. With --no-offload, the trainer and the engine stay on it, with
    a smaller cache and micro-batch if need be. Default: on a GPU, offload only what does not fit."""
    rollout_fp8: bool = False
    """Sample from an FP8 copy of the policy. GPUs only."""
    vllm_args: dict[str, Any] = {}
    """More engine arguments, such as '{enforce_eager: true}'."""
    megatron_args: dict[str, Any] = {}
    """More fields of TransformerConfig, such as '{moe_permute_fusion: false}'."""
    collective_timeout: PositiveFloat = 7200
    """Seconds after which a collective fails. The watchdog should come first, since it names the cause."""


class RunSettings(Section):
    """The run"""

    output: str | None = None
    """The run folder. If it holds a run, that run resumes. Default: a new folder under runs/."""
    steps: NonNegativeInt | None = None
    """How many steps the run takes in all. Default: 100, or one for each file of --rollouts."""
    epochs: PositiveFloat | None = None
    """In place of --steps: as many steps as draw each prompt so often."""
    rollouts: str | None = None
    """Train on the saved rollouts in this folder, one file a step, without vLLM."""
    resume_from: str | None = None
    """A checkpoint of another run to branch from, if --output has none of its own."""
    hub_revisions: dict[str, str] = {}
    """The commit, branch or tag of a hub model or data set, as in '{OWNER/NAME: v2, datasets/OWNER/NAME: main}'.
    Default: those that the run began with."""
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
    """Seconds without progress on any rank, after which the watchdog ends the job."""
    max_gap: PositiveFloat = 1.05
    """Warn when the log-prob mismatch, train/token_mult_prob_error, is above this."""
    max_skipped_updates: PositiveInt = 3
    """Stop after this many non-finite gradients in a row."""
    show_every: NonNegativeInt = 10
    """Steps between the samples that the console shows; 0 for none. The first step has one too."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project."""
    profile: PositiveInt | None = None
    """Write a torch trace of this step to profile/. It names the phases and the trainer's layers."""
    profile_operators: bool = True
    """The trace has every torch operator and allocation. Without them, it has only the phases, the layers and the
    GPU's kernels, and the step is slowed less."""
    profile_growth: PositiveInt | None = None
    """Write the Python allocation sites that grew from this step to the end of the run to profile/. This slows every
    later step."""


class Settings(Section):
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    episodes: EpisodeSettings = EpisodeSettings()
    rewards: RewardSettings = RewardSettings()
    sampling: SamplingSettings = SamplingSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    objective: ObjectiveSettings = ObjectiveSettings()
    optimization: OptimizerSettings = OptimizerSettings()
    layout: LayoutSettings = LayoutSettings()
    libraries: LibrarySettings = LibrarySettings()
    run: RunSettings = RunSettings()

    @staticmethod
    def of(values: Mapping[str, Any]) -> "Settings":
        """From flat keys."""
        nested: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
        for key, value in values.items():
            nested[SECTION_OF[key]][key] = value
        try:
            return Settings.model_validate(nested)
        except ValidationError as error:
            first = error.errors()[0]
            problem = re.sub(r"^(Input|String) should|^Value error,", "should", first["msg"])
            raise UserError(f"{flag(str(first['loc'][1]))} {problem}, not {shown(first['input'])}.") from error

    def flat(self) -> dict[str, Any]:
        """Returns each setting by its key, as a plain value."""
        values = {}
        for section in self.model_dump(mode="json").values():
            values.update(section)
        for key, value in values.items():
            if isinstance(value, list) and len(value) == 1:
                values[key] = value[0]
        return values

    def recorded(self) -> dict[str, Any]:
        """Returns them as config.yaml and checkpoints have them, with no secrets."""
        return as_recorded(self.flat())

    def changed(self, **values: Any) -> "Settings":
        return Settings.of(self.flat() | values)


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


SECTIONS: dict[str, type[Section]] = {name: type(field.default) for name, field in Settings.model_fields.items()}
SECTION_OF: dict[str, str] = {}
for _name, _section in SECTIONS.items():
    SECTION_OF.update(dict.fromkeys(_section.model_fields, _name))
