"""The next candidate: an initial design, then the engine's proposals and local search."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from fbeta_tuner.records import SearchState, Trial, TrialStatus
from fbeta_tuner.search import events
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.engines import STARTUP_TRIAL_COUNT, Engine, EngineSpec
from fbeta_tuner.search.ranking import compute_lead, rank_contenders
from fbeta_tuner.spaces.parameters import Params, Space

MAX_NEIGHBOR_ATTEMPTS = 20
MIN_LOCAL_FRACTION, MAX_LOCAL_FRACTION = 0.25, 0.85
TRIALS_PER_PARAMETER = 8  # before a model of the scores beats local search
ENGINE_STEP_SIZE = 2  # the parameters that the engine chooses in a local step


@dataclass(frozen=True)
class CandidateSpace:
    """What the sampler needs to know about the model.

    Attributes:
        space: The parameters that are known before any job has run.
        get_initial_design: Returns the changes to the default candidate to try first.
        get_static_params: Returns the parameters that determine the compiled function.
        get_compile_key: Returns the key of that function.
    """

    space: Space
    get_initial_design: Callable[[Space], list[Params]] = lambda space: []
    get_static_params: Callable[[Params], Params | None] = lambda params: None
    get_compile_key: Callable[[Params], str | None] = lambda params: None


class CandidateSampler:
    """Turns the scheduler's requests and the trials' results into events.

    The engine is created on first use and is then told the stored trials. That serves resuming,
    and it keeps the engine's imports out of the time before the first jobs.
    """

    def __init__(
        self, candidates: CandidateSpace, engine_spec: EngineSpec, config: SchedulerConfig
    ) -> None:
        self.candidates, self._engine_spec, self._config = candidates, engine_spec, config
        self._engine: Engine | None = None

    def prepare_engine(self, state: SearchState) -> list[events.Event]:
        """Create the engine while the workers are busy, if the first results will need it."""
        return self._create_engine(state) if self._engine_spec.rung_count > 1 else []

    def sample_candidate(
        self, state: SearchState, request: events.SampleCandidate
    ) -> list[events.Event]:
        """Return a `CandidateSampled` or `SpaceExhausted` event, and any new promotions."""
        number, space = len(state.trials), state.extend_space(self.candidates.space)
        rng = random.Random(f"{self._engine_spec.seed}/{number}")
        is_guided, keys = self._engine_spec.algorithm != "random", request.preferred_keys
        first = state.progress.initial_params
        design = self.candidates.get_initial_design(space) if is_guided else []
        points = map(space.fill_defaults, [first, *(first | changes for changes in design)])
        if (params := self._find_new(state, points, keys)) is not None:
            return self._register_candidate(number, space, params)
        if (fallback := self._find_new(state, space.iterate_candidates(rng))) is None:
            return [events.SpaceExhausted()]
        fixed = self._get_compiled_params(state, keys)
        if is_guided and (anchors := self._list_anchors(state)):
            for imposed in (fixed, {}):
                neighbors = _iterate_neighbors(anchors, space, imposed, rng)
                if (neighbor := self._find_new(state, neighbors)) is not None:
                    fallback = neighbor
                    break
            is_import_too_slow = request.seconds_left < 3 * self._engine_spec.import_seconds
            if self._engine is None and is_import_too_slow:
                return self._register_candidate(number, space, fallback)
            if self._should_search_locally(state, space, rng):
                if number % 2 or not self._config.use_engine_steps:
                    return self._register_candidate(number, space, fallback)
                fixed = _release_parameters(anchors[0].params, space, fixed, rng)
        return self._ask_engine(state, space, fixed, fallback)

    def report_result(
        self, state: SearchState, trial_number: int, score: float | None
    ) -> list[events.Event]:
        """Tell the engine a rung's score, or None for a failure. Return its decisions."""
        if self._engine is None:
            return []
        if score is None:
            self._engine.close_trial(trial_number, None)
            return self._pop_promotions(state)
        is_pruned = self._engine.tell(trial_number, score)
        return [*([events.TrialPruned(trial_number)] * is_pruned), *self._pop_promotions(state)]

    def _list_anchors(self, state: SearchState) -> list[Trial]:
        """Return the trials to search near: the leading two, or the default until it has run."""
        contenders = rank_contenders(state.trials, self._config)[:2]
        return contenders or [trial for trial in state.trials[:1] if not trial.failure_reason]

    def _find_new(
        self, state: SearchState, points: Iterable[Params], keys: frozenset[str] = frozenset()
    ) -> Params | None:
        """Return the first point that is untried, and has one of `keys` if there are any."""
        for params in points:
            is_allowed = not keys or self.candidates.get_compile_key(params) in keys
            is_untried = is_allowed and _find_duplicate(state, params) is None
            if is_untried and not self._is_rejected(state, params):
                return params
        return None

    def _is_rejected(self, state: SearchState, params: Params) -> bool:
        """Return whether the same architecture has already exceeded a limit of the search."""
        rejected = {trial.compile_key for trial in state.trials if trial.is_rejected} - {None}
        return bool(rejected) and self.candidates.get_compile_key(params) in rejected

    def _ask_engine(
        self, state: SearchState, space: Space, fixed: Params, fallback: Params
    ) -> list[events.Event]:
        """If the outcome of the engine's proposal is known, tell it, and try `fallback`."""
        number, promotions = len(state.trials), self._create_engine(state)
        assert self._engine
        params, rung = self._engine.ask(number, space, fixed)
        duplicate = _find_duplicate(state, params)
        if duplicate is None and not self._is_rejected(state, params):
            compile_key = self.candidates.get_compile_key(params)
            return [*promotions, events.CandidateSampled(params, rung, compile_key)]
        score = duplicate.rung_scores.get(rung, duplicate.score) if duplicate else None
        self._engine.close_trial(number, score)
        return [
            *promotions,
            *self._pop_promotions(state),
            *self._register_candidate(number, space, fallback),
        ]

    def _register_candidate(self, number: int, space: Space, params: Params) -> list[events.Event]:
        rung = self._engine.ask(number, space, params)[1] if self._engine else 0
        return [events.CandidateSampled(params, rung, self.candidates.get_compile_key(params))]

    def _should_search_locally(self, state: SearchState, space: Space, rng: random.Random) -> bool:
        """The fraction of unrestricted proposals grows with the trials for each parameter."""
        if len(state.trials) < STARTUP_TRIAL_COUNT:
            return True
        free_count = sum(not parameter.is_fixed for parameter in space.values())
        decay = len(state.trials) / (TRIALS_PER_PARAMETER * free_count + 1) + 1 / (free_count + 1)
        return rng.random() < max(MIN_LOCAL_FRACTION, MAX_LOCAL_FRACTION - decay)

    def _get_compiled_params(self, state: SearchState, keys: frozenset[str]) -> Params:
        """Return the static parameters of the best trial that has one of these compile keys."""
        for trial in rank_contenders(state.trials, self._config) if keys else ():
            if trial.compile_key in keys:
                return self.candidates.get_static_params(trial.params) or {}
        return {}

    def _create_engine(self, state: SearchState) -> list[events.Event]:
        """Create the engine unless it exists. Return the promotions that are still open."""
        if self._engine is not None:
            return []
        self._engine = engine = self._engine_spec.create_engine(len(state.trials))
        space, promotions = state.extend_space(self.candidates.space), list[events.Event]()
        for trial in state.trials:
            _, rung = engine.ask(trial.number, space, space.fill_defaults(trial.params))
            promotions += self._advance_trial(state, trial, rung, is_replay=True)
            promotions += self._pop_promotions(state, is_replay=True)
        return promotions

    def _pop_promotions(self, state: SearchState, is_replay: bool = False) -> list[events.Event]:
        assert self._engine
        return [
            event
            for number, rung in iter(self._engine.pop_promotion, None)
            for event in self._advance_trial(state, state.trials[number], rung, is_replay)
        ]

    def _advance_trial(
        self, state: SearchState, trial: Trial, rung: int, is_replay: bool
    ) -> list[events.Event]:
        """Handle the engine's wish to run `trial` at `rung`, whose outcome may be stored already.

        A promotion is refused if the trial lacks `min_promotion_lead` over a trusted default.
        """
        assert self._engine
        if rung in trial.rung_scores:
            self._engine.tell(trial.number, trial.rung_scores[rung])
            return []
        if trial.pending_rung is not None:
            return []
        is_open = not is_replay or trial.status == TrialStatus.COMPLETE
        if not (is_open and all(done < rung for done in trial.rung_scores)):
            self._engine.close_trial(trial.number, trial.score)
            return []
        can_prune = self._engine_spec.pruner != "none"
        if self._config.is_default_trusted and can_prune and trial.number != 0:
            lead = compute_lead(trial, state.trials[0])
            if lead is not None and lead < self._config.min_promotion_lead:
                self._engine.close_trial(trial.number, trial.score)
                return [events.TrialPruned(trial.number)]
        return [events.TrialPromoted(trial.number, rung)]


def _find_duplicate(state: SearchState, params: Params) -> Trial | None:
    """A build(hp) function uses only some of its values, and the others make no difference."""
    for trial in state.trials:
        if trial.sampled_params == params or trial.params.items() <= params.items():
            return trial
    return None


def _iterate_neighbors(
    anchors: list[Trial], space: Space, fixed: Params, rng: random.Random
) -> Iterator[Params]:
    """Yield small changes to the `anchors`, with the `fixed` values imposed."""
    free = Space({name: parameter for name, parameter in space.items() if name not in fixed})
    for _ in range(MAX_NEIGHBOR_ATTEMPTS):
        params = rng.choice(anchors).params
        yield space.fill_defaults(params | free.sample_neighbor(params, rng) | fixed)


def _release_parameters(anchor: Params, space: Space, fixed: Params, rng: random.Random) -> Params:
    """Return `anchor` with `fixed` imposed, and without a few parameters for the engine to set."""
    params = space.fill_defaults(anchor | fixed)
    names = [name for name in params if name not in fixed and not space[name].is_fixed]
    released = rng.sample(names, min(ENGINE_STEP_SIZE, len(names)))
    return {name: value for name, value in params.items() if name not in released}
