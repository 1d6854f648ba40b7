"""An audit's findings, worded for people."""

LABELS = {
    "leak": "Leak",
    "no_leak_found": "No leak found",
    "inconclusive": "Inconclusive",
    "skipped": "Skipped",
}
