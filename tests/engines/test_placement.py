from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from benchmarks import placement as simulation
from engines.pool.placement import Placement


def over(engines, **options):
    placement = Placement(**options)
    placement.use(engines)
    return placement


def visit(placement, session, group=None):
    engine = placement.acquire(session, group)
    placement.release(engine)
    return engine


def test_new_sessions_take_turns_on_idle_engines_and_then_stay():
    placement = over("abc")
    assert [visit(placement, session) for session in "123321"] == list("abccba")


def test_new_work_goes_to_the_least_loaded():
    placement = over("ab")
    placement.acquire("busy")
    assert {visit(placement, str(session)) for session in range(5)} == {"b"}


def test_a_group_shares_an_engine_until_it_is_crowded():
    placement = over("abcd")
    assert [placement.acquire(str(session), "g") for session in range(10)] == list("aaaaaaaabb")


def test_overload_moves_a_session_for_good():
    placement = over("ab")
    assert visit(placement, "s") == "a"
    placement.use("a")
    for session in range(20):
        placement.acquire(str(session))
    placement.use("ab")
    assert visit(placement, "s") == "b"
    for _ in range(20):
        placement.release("a")
    assert visit(placement, "s") == "b"


def test_only_the_latest_sessions_are_remembered():
    placement = over("abc", capacity=2)
    assert [visit(placement, session) for session in "12312"] == list("abcab")
    assert [visit(placement, session) for session in "213"] == list("bac")
    placement.forget("3")
    assert visit(placement, "3") == "a"


engines = st.sets(st.sampled_from("abc")).map(sorted)


@given(st.lists(st.tuples(engines, engines, st.sampled_from("123"), st.sampled_from([None, "g"]), st.booleans())))
def test_only_offered_engines_get_work_and_every_request_is_counted(steps):
    placement, running = Placement(), []
    for offered, avoided, session, group, release in steps:
        placement.use(offered)
        engine = placement.acquire(session, group, avoided)
        assert engine in (set(offered) - set(avoided) or {None})
        running += [engine] if engine else []
        if release and running:
            placement.release(running.pop(0))
        assert dict(placement.load) == Counter(running)


def test_it_is_within_two_percent_of_the_best_blind_policy_on_both_counts():
    sessions = simulation.workload(seed=7)
    *blind, ours = (simulation.simulate(sessions, policy) for policy in simulation.policies().values())
    assert ours.hit_rate >= 0.98 * max(result.hit_rate for result in blind)
    assert ours.spread <= 1.02 * min(result.spread for result in blind)
