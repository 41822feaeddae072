"""What is known or assumed of a checkpoint that does not state its conventions."""

from vla_rl.contracts import Camera, Conventions, EnvSpec
from vla_rl.policy import LIBERO, MissingConventions
from vla_rl_policies.fine_tuning import arm_state
from vla_rl_policies.lerobot.checkpoint import Checkpoint
from vla_rl_policies.lerobot.statistics import is_base

ASSUMED_LIBERO = (
    "The checkpoint does not state its conventions, so those of the usual LIBERO datasets are assumed. "
    "Confirm them with policy.conventions=libero, or give a file."
)


def own_conventions(spec: EnvSpec) -> Conventions:
    """For random weights: the environment's own actions, cameras and state, with LIBERO's mirroring."""
    cameras = {role: Camera(f"observation.images.{role}", mirror=True) for role in spec.cameras}
    return Conventions(spec.action, cameras, arm_state(spec), state_frame=spec.state_frame)


def foreign_conventions(checkpoint: Checkpoint, spec: EnvSpec) -> tuple[Conventions, tuple[str, ...]]:
    """With a caveat if they are assumed. A base model has yet to learn any, so it may take the environment's."""
    if known := checkpoint.family.known(checkpoint.source):
        return known.conventions, ()
    if spec.simulator == "libero":
        return LIBERO, () if is_base(checkpoint) else (ASSUMED_LIBERO,)
    if is_base(checkpoint):
        return own_conventions(spec), ()
    raise no_conventions(checkpoint.name, spec)


def unseen_suites(checkpoint: Checkpoint, spec: EnvSpec) -> tuple[str, ...]:
    """A caveat if a published checkpoint meets a suite that it was not trained on."""
    family = checkpoint.family
    if (known := family.known(checkpoint.source)) is None:
        return ()
    unseen = [part.suite for part in spec.parts or (spec,) if part.suite not in known.suites]
    if not unseen:
        return ()
    others = [name for name, each in family.published.items() if set(unseen) <= set(each.suites)]
    advice = f" policy.path={others[-1]} was." if others else ""
    return (f"The checkpoint was not trained on {', '.join(unseen)}.{advice}",)


def no_conventions(source: str, spec: EnvSpec) -> MissingConventions:
    return MissingConventions(
        f"{source} does not say what its cameras, state and actions mean, and there is no usual "
        f"answer for {spec.choice}. Give policy.conventions=FILE or a preset; docs/conventions.md has both. "
        "`vla-rl doctor` with the same settings drafts a file."
    )
