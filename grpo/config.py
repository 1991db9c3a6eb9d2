"""Typed settings: the one source of flags, YAML keys and --help. Sections are only for grouping; names are flat."""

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
    fp8: bool = False
    """Do the trainer's matrix products in FP8. Needs Transformer Engine."""


class Data(Section):
    """Data"""

    data: str = "builtin:arithmetic"
    """The prompts: a JSON Lines file."""
    system_prompt: str | None = None
    """Put before every prompt that has no system message of its own."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are dropped and counted. Default: 1024, or less to fit the context."""


class Rewards(Section):
    """Rewards"""

    reward: Strings = ("math",)
    """One or more of: math, FILE.py:FUNCTION."""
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
    seed: NonNegativeInt = 0
    """Fixes the order of the data and every sample."""


class Evaluation(Section):
    """Evaluation"""

    eval_data: Strings = ()
    """Held-out prompts. Default: rows set aside from --data."""
    eval_every: NonNegativeInt | None = None
    """Steps between evaluations; 0 for none. Default: 10 with --eval-data, and otherwise 0."""
    eval_rows: PositiveInt | None = None
    """Use only so many rows of each set. Default: all; of --data, a tenth and at most 128."""
    eval_samples: PositiveInt = 1
    """Completions of each prompt: the k of pass@k."""
    eval_temperature: NonNegativeFloat | None = None
    """0 is greedy. Default: --temperature."""


class Optimization(Section):
    """The optimizer"""

    optimizer: Literal["adam"] = "adam"
    """The optimizer."""
    lr: NonNegativeFloat = 1e-6
    """The learning rate."""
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

    loss: Literal["dapo"] = "dapo"
    """The loss."""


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
    """Tokens that a rank trains on at once. Default: 1024 on a CPU, 8192 on a GPU."""


class Libraries(Section):
    """The libraries"""

    share_prompts: bool = True
    """Put a group's prompt through the trainer once. The gradient is the same."""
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

    def changed(self, **values: Any) -> "Settings":
        return Settings.of(self.flat() | values)


SECTIONS: dict[str, type[Section]] = {name: type(field.default) for name, field in Settings.model_fields.items()}
SECTION_OF = {key: name for name, section in SECTIONS.items() for key in section.model_fields}
