import re

from tests.support.programs import EXAMPLES, output, python


def test_the_two_do_not_fit_together_and_the_generator_sees_each_policy():
    text = output(python(EXAMPLES / "trainer_and_generator.py", "--rounds=3"))
    versions, scores = zip(*re.findall(r"policy (\d): (\d+)% right", text), strict=True)
    assert versions == ("1", "2", "3")
    assert int(scores[0]) + 20 < int(scores[2])
    trainer, generator, capacity = map(int, re.findall(r"(\d+) ?MiB", text))
    assert trainer + generator > capacity
