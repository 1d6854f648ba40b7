"""What the audit spends to find each of the lab's faults."""

from harness.partywall import audit, lab
from partywall.lab.fault_list import FAULTS


def main():
    print("| Fault | What it does | Probe | Evidence | Requests | Tokens |\n" + "|---" * 6 + "|")
    for name, fault in FAULTS.items():
        with lab(name) as server:
            report = audit(server, "--own-server", "--probes", fault.shown_by)
        evidence = report["probes"][fault.shown_by]["evidence"]
        kind = evidence[0]["kind"] if evidence else "MISSED"
        cost = f"{report['requests']} | {report['tokens']:,}"
        print(f"| `{name}` | {fault.summary} | {fault.shown_by} | {kind} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
