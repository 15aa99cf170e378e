"""Reads pytest's JUnit reports, and fails if a test was skipped for want of something that CI can install."""

import sys
from xml.etree import ElementTree

EXCUSES = ("needs a GPU", "TensorRT's headers")

faults = [
    f"{report}: {case.get('classname')} {case.get('name')} was skipped: {skip.text}"
    for report in sys.argv[1:]
    for case in ElementTree.parse(report).iter("testcase")
    for skip in case.iter("skipped")
    if not any(excuse in skip.attrib["message"] for excuse in EXCUSES)
]
sys.exit("\n".join(faults) or None)
