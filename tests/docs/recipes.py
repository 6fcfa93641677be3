"""The recipes that are slow, or need Numba and JAX. `make test-recipes` runs them."""

import re

import pytest

from tests.docs.pages import follow, page, save_files

QUICK = {"CI", "Notebooks"}  # test_walkthroughs.py runs these
HEADINGS = re.findall(r"^## (.*)", page("docs/recipes.md"), re.M)


@pytest.mark.parametrize("heading", [each for each in HEADINGS if each not in QUICK])
def test_recipe(heading, tmp_path):
    follow(page("docs/recipes.md", heading), tmp_path)


def test_the_readme_runs_two_jobs_on_one_broker(tmp_path):
    save_files(page("docs/tutorial.md"), tmp_path)
    for name in ("train_a.py", "train_b.py"):
        (tmp_path / name).symlink_to("train.py")
    text = page("README.md", "Share a GPU") + "```console\n$ wait $!\n$ kill %1\n```\n"
    output = follow(text, tmp_path)
    assert len(re.findall(r"^loss ", output, re.M)) == 2
    assert "private broker" not in output
