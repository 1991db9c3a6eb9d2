"""GRPO. Every rank runs this loop, and every call in it is made by all ranks together."""

from grpo.rollout.actor import Actor
from grpo.rollout.sampler import RewardsFailedError
from grpo.run.checkpoints import Checkpoints
from grpo.run.record import Record
from grpo.run.stop import StoppedError
from grpo.update import Learner


def train(actor: Actor, learner: Learner, checkpoints: Checkpoints, run: Record) -> None:
    """Take the run from the step that it has reached to its last."""
    try:
        if run.lacks_evaluation:
            run.add_evaluation(*actor.evaluate())
        for step in run.steps():
            with run.profile.of(step):
                take_step(step, actor, learner, checkpoints, run)
    except (StoppedError, RewardsFailedError):
        # Neither comes in the middle of an update, so the last finished step is there to be saved.
        actor.rest()
        checkpoints.save_now(run.progress)
        raise


def take_step(step: int, actor: Actor, learner: Learner, checkpoints: Checkpoints, run: Record) -> None:
    # The engine's turn: sample a group of completions for each prompt, and score them.
    rollouts, figures = actor.rollouts(step)

    # The trainer's turn: advantages within each group, the gradient of the loss, and the update.
    actor.rest()
    with run.phases("train"):
        figures |= learner.update(rollouts, step)
    if run.saves(step):
        with run.phases("save"):
            checkpoints.snapshot()

    # The engine's turn again, with the new weights.
    actor.refresh()
    run.finish_step(step, rollouts, figures, actor.position, learner.optimizer.updates)
    if run.lacks_evaluation:
        run.add_evaluation(*actor.evaluate())

    # The checkpoint is written while the next step runs, and only after all that it stands for is on disk.
    if run.saves(step):
        checkpoints.write(run.progress)
