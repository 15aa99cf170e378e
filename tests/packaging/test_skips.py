import sys

import pytest

from tests.programs import CHECKOUT, attempt


@pytest.mark.parametrize(
    ("reason", "code"), [("needs a GPU", 0), ("set it to TensorRT's headers", 0), ("needs helm", 1)]
)
def test_ci_fails_on_a_skip_that_it_could_have_avoided(tmp_path, reason, code):
    report = tmp_path / "report.xml"
    report.write_text(f'<testsuite><testcase name="a"/><testcase><skipped message="{reason}"/></testcase></testsuite>')
    assert attempt(sys.executable, CHECKOUT / ".ci/check_skips.py", report).returncode == code
