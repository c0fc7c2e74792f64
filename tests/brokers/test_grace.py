from potatoq.brokers.grace import Grace


def seconds_of_recovery(grace, answers):
    return [second for second in answers if grace.has_passed(second)]


def test_nothing_is_recovered_for_one_lease_after_connecting():
    assert seconds_of_recovery(Grace(30, 1), range(100, 133)) == [131, 132]


def test_a_failed_call_starts_the_wait_anew():
    grace = Grace(30, 1)
    seconds_of_recovery(grace, range(100))
    grace.interrupt()
    assert seconds_of_recovery(grace, range(100, 132)) == [131]


def test_so_does_a_late_answer_that_healthy_leases_may_not_have_outlasted():
    assert seconds_of_recovery(Grace(30, 1), [*range(32), *range(52, 84)]) == [31, 83]
