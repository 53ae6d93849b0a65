"""The demo's agent: a command that reads its wake on standard input and prints its reply."""

import json
import sys


def main() -> None:
    wake = json.load(sys.stdin)
    known = (wake["resumeState"] or {}).get("escalated", [])
    tickets = wake["deltas"]["tickets"]["sampleRecords"]
    new = [each["id"] for each in tickets if each["priority"] == "urgent" and each["id"] not in known]
    summary = f"resumed with {json.dumps(wake['resumeState'])}, escalated {new}"
    print(
        json.dumps(
            {"summary": summary, "resumeState": {"escalated": [*known, *new][-20:]}, "useful": bool(new)}
        )
    )


if __name__ == "__main__":
    main()
