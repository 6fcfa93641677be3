"""Jobs that take no turns, beside several that do."""

from arena_broker.budget.schedule import Kind, Request, Schedule


def test_a_new_job_gets_the_room_that_no_queued_turn_needs():
    schedule = Schedule(100, 5, 1, lambda: 0)

    def ask(kind, size, *seconds):
        schedule.ask(request := Request(schedule.new_job(100), kind, size), *seconds)
        schedule.settle()
        return request

    first, second, third = (ask(Kind.TURN, 60) for _ in range(3))
    schedule.release(first.job)
    schedule.settle()
    assert second.granted  # after the third had arrived, which now waits for it

    assert not ask(Kind.LEASE, 41, 0).granted
    assert ask(Kind.LEASE, 40, 0).granted
    schedule.release(second.job)
    schedule.settle()
    assert third.granted
