"""An evaluation that writes each episode as it ends, and so can go on after an interruption."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from vla_rl.contracts import Episode
from vla_rl.evaluation.evaluate import EvalRequest, Evaluator, shuffled_instructions
from vla_rl.evaluation.plans import SuitePlan
from vla_rl.evaluation.statistics import Score, score
from vla_rl.evaluation.video import choose_videos, first_episodes, write_video
from vla_rl.policy import Model
from vla_rl.rollout.play import OnFinish, Outcome, noop
from vla_rl.runs.folder import Row, RunFolder, episode_row
from vla_rl.runs.hashes import hash_checkpoint, how_it_acts, same_acting, same_hash
from vla_rl.storage import damaged, read_json, remove, write_json


@dataclass(frozen=True)
class Conditions:
    """What an evaluation's episodes depend on besides the settings. They count together only if all of it is equal."""

    stage: str
    weights: str | None  # their hash
    acting: list[object]
    reward: str | None  # the hash of the classifier that judges
    suites: list[Row]
    wall_s: float = 0.0  # spent so far, over all jobs

    @classmethod
    def of(cls, stage: str, policy: Model, reward: str | None, suites: Sequence[SuitePlan]) -> "Conditions":
        found = cls(stage, hash_checkpoint(policy), how_it_acts(policy), reward, [each.describe() for each in suites])
        return cls(**json.loads(json.dumps(asdict(found))))  # as it will be read back

    @classmethod
    def read(cls, folder: RunFolder) -> "Conditions | None":
        if not folder.conditions.exists():
            return None
        try:
            return cls(**read_json(folder.conditions))
        except TypeError as error:
            raise damaged(folder.conditions, error) from error

    def write(self, folder: RunFolder, wall_s: float = 0.0) -> None:
        write_json(folder.conditions, asdict(replace(self, wall_s=round(wall_s, 1))))

    def change_from(self, earlier: "Conditions") -> str | None:
        """Return the first difference, in words that follow "It began with"."""
        if self.stage != earlier.stage:
            return f"the stage {earlier.stage}"
        if not same_hash(earlier.weights, self.weights):
            return f"other weights or statistics (hash {str(earlier.weights)[:12]}, now {str(self.weights)[:12]})"
        if not same_acting(earlier.acting, self.acting):
            return "a policy of another chunk, other denoising steps or other conventions"
        if self.reward != earlier.reward:
            return "another success classifier"
        for now, then in zip(self.suites, earlier.suites, strict=False):
            for key, was in then["protocol"].items():  # a later version may record more
                if (found := now["protocol"].get(key)) != was:
                    return f"another protocol: the {key} of {then['name']} was '{was}', and is now '{found}'"
        return None if earlier.has_tasks_of(self.suites) else "other tasks, instructions or step limits"

    def has_tasks_of(self, suites: Sequence[Row]) -> bool:
        ours, theirs = ([suite | {"protocol": None} for suite in each] for each in (self.suites, suites))
        return ours == theirs


class Scoring:
    """One stage's part of `episodes.jsonl` and `videos/`. Constructing it writes nothing."""

    def __init__(
        self,
        folder: RunFolder,
        stage: str,
        suites: Sequence[SuitePlan],
        seed: int,
        videos: int,
        shuffle_instructions: bool = False,
    ) -> None:
        self._folder, self._stage, self._suites = folder, stage, suites
        self._seed, self._videos, self._shuffle = seed, videos, shuffle_instructions
        self._done: dict[tuple[str | None, Episode], Outcome] = {}
        planned = {(suite.shift, episode) for suite in suites for episode in suite.episodes}
        for number, row in enumerate(folder.rows(folder.episodes), start=1):
            try:
                if row["stage"] != stage:
                    continue
                key = row.get("shift"), Episode(row["suite"], row["task"], row["split"], row["index"])
                if key not in planned or key in self._done:
                    raise damaged(folder.episodes, f"line {number} repeats an episode, or is of none that is planned")
                diverged = bool(row.get("diverged"))
                self._done[key] = Outcome(
                    key[1], bool(row["success"]), int(row["steps"]), diverged=diverged, env_return=row.get("return")
                )
            except (KeyError, TypeError, ValueError) as error:
                raise damaged(folder.episodes, f"line {number} is no episode") from error

    def outcomes(self, suite: SuitePlan) -> list[Outcome]:
        """Return those of the suite's finished episodes, in the plan's order."""
        return [self._done[key] for episode in suite.episodes if (key := (suite.shift, episode)) in self._done]

    def score(self, suite: SuitePlan) -> Score:
        return score(outcome.success for outcome in self.outcomes(suite))

    def is_complete(self) -> bool:
        return len(self._done) == sum(len(suite.episodes) for suite in self._suites)

    def has_work(self, suite: SuitePlan) -> bool:
        return len(self.outcomes(suite)) < len(suite.episodes) or bool(self._unfilmed(suite))

    def play(self, suite: SuitePlan, play: Evaluator, on_finish: OnFinish) -> None:
        """Play what is left of `suite`. `on_finish` hears of each episode once it is on disk."""

        def keep(outcome: Outcome) -> None:
            self._write_video(suite, outcome)  # first, since an episode with a line is never played again
            self._folder.append(self._folder.episodes, [self._row(suite, outcome)])
            self._done[suite.shift, outcome.episode] = replace(outcome, video=None)
            on_finish(outcome)

        self.tidy()
        finished = {outcome.episode: outcome.steps for outcome in self.outcomes(suite)}
        film = first_episodes(suite.episodes, self._videos)
        told = shuffled_instructions(suite.spec, suite.episodes, self._seed) if self._shuffle else None
        play(EvalRequest(suite.episodes, self._seed, film, told, finished), keep)

        again = [outcome.episode for outcome in self._unfilmed(suite)]
        for outcome in play(EvalRequest(again, self._seed, set(again), told), noop):
            if outcome.success == self._done[suite.shift, outcome.episode].success:  # another batch rounds otherwise
                self._write_video(suite, outcome)
        self.tidy()

    def tidy(self) -> None:
        """Put the lines in the plan's order, without one that was cut short, and delete the spare videos."""
        others = [row for row in self._folder.rows(self._folder.episodes) if row["stage"] != self._stage]
        own = [self._row(suite, outcome) for suite in self._suites for outcome in self.outcomes(suite)]
        self._folder.write_rows(self._folder.episodes, others + own)
        for suite in self._suites:
            filmed = self._filmed(suite)
            for outcome in set(filmed) - set(choose_videos(filmed, self._videos)):
                remove(self._folder.video(self._row(suite, outcome)))

    def _unfilmed(self, suite: SuitePlan) -> list[Outcome]:
        """Return the episodes to play again for a video: none on a robot, or without pictures."""
        if suite.spec.group == "robot" or not (filmed := self._filmed(suite)):
            return []
        return [outcome for outcome in choose_videos(self.outcomes(suite), self._videos) if outcome not in filmed]

    def _filmed(self, suite: SuitePlan) -> list[Outcome]:
        files = set(self._folder.videos.glob("*.mp4"))
        return [each for each in self.outcomes(suite) if self._folder.video(self._row(suite, each)) in files]

    def _write_video(self, suite: SuitePlan, outcome: Outcome) -> None:
        if outcome.video is not None:
            write_video(self._folder.video(self._row(suite, outcome)), outcome.video)

    def _row(self, suite: SuitePlan, outcome: Outcome) -> Row:
        return episode_row(self._stage, outcome, suite.shift)
