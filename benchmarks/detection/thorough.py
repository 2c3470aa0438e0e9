"""What `--effort thorough` adds to the guard with the witness, on the attacks of `uploads`."""

from benchmarks.detection import clothing, uploads


def main() -> None:
    options = uploads.parser(__doc__).parse_args()
    cases = {
        "Normal": uploads.Case(witness=options.witness),
        "Thorough": uploads.Case(witness=options.witness, detector="fusion:effort=thorough"),
    }
    runs = dict(zip(cases, uploads.measure(list(cases.values()), options).values(), strict=True))

    columns = {
        f"{effort}: {verdict}": (run, key, clothing.FPR)
        for verdict, key in (("flagged", "p_value"), ("disputed", "dispute_p_value"))
        for effort, run in runs.items()
    }
    uploads.print_caught(columns, "Caught")
    uploads.print_honest(columns)
    uploads.print_answers(runs)
