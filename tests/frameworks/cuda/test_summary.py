"""What the summary of a GPU job says."""


def test_it_says_that_cpu_tensors_were_not_watched(run_case):
    assert "not watched: PyTorch's CPU tensors" in run_case("programs_cases:mlp", "debug").stderr
