"""A test suite under ``run --debug``."""

import pytest

SUITE = """
    import resource, pytest, arena_client as ac
    from bugs import *

    resource.setrlimit(resource.RLIMIT_NOFILE, (COUNT, COUNT))
    kept = []

    @pytest.mark.parametrize("number", range(COUNT))
    def test_with_an_arena(number):
        with ac.connect(ADDRESS) as arena:
            assert not arena.zeros(4).numpy().any()

    def test_culprit():
        kept.append(overrun(np.zeros(3)))

    def test_innocent():
        kept.clear()
"""


@pytest.mark.parametrize(("command", "tests"), [(["-m", "pytest"], 128), (["pytest"], 64)])
def test_it_names_the_test_with_warnings_as_errors_and_few_descriptors(project, command, tests):
    address = str(project.broker.socket)
    project.write("pytest.ini", "[pytest]\nfilterwarnings = error\n")
    project.write("test_a.py", SUITE.replace("COUNT", str(tests)).replace("ADDRESS", repr(address)))
    done = project.run(project.joined, "--findings=found.json", *command, "-q", "-p", "no:asyncio")
    assert done.returncode == 3 and f"{tests + 2} passed" in done.stdout, done.stdout + done.stderr
    assert [each["test"] for each in project.findings()] == ["test_a.py::test_culprit"]
    assert "during test_a.py::test_culprit" in done.stderr
