"""Runs the same transfers on a stock network, a bypass network and the host's, and shows them side by side."""

from contenders import BYPASSD, HOST, STOCK, Contender
from hosts import FAR_IP, say, throwaway_hosts
from paths import outbound, published
from results import Settings, Summary, Table, layout, number
from speed import Comparison
from workloads import DOWNLOAD, ROUND_TRIPS, STREAMS, UPLOAD

CONTENDERS = STOCK, BYPASSD, HOST
SETTINGS = Settings(rounds=3, seconds=1, scale=1)


def medians(table: Table) -> list[list[str]]:
    lines = [[table.title, *table.columns]]
    for figure in UPLOAD, DOWNLOAD, ROUND_TRIPS:
        summaries = (Summary.of(table.samples(figure, column)) for column in table.columns)
        lines.append([f"  {figure}", *(number(summary.median) if summary else "failed" for summary in summaries)])
    return lines


def address_seen(contender: Contender) -> str:
    with published(contender, ["upload"]) as setup:
        setup.wait_for("upload")
        report = setup.iperf("upload", 30, "--time=1", "--get-server-output")
    return str(report["server_output_json"]["start"]["accepted_connection"]["host"])


def main() -> None:
    with throwaway_hosts("demo"):
        [out] = Comparison("From a container to another machine", outbound, CONTENDERS, STREAMS)(SETTINGS)
        [into] = Comparison(f"From {FAR_IP} to a published port", published, CONTENDERS, STREAMS)(SETTINGS)
        say("Asking each server who its client is")
        seen = ["  Address that the server saw", *map(address_seen, CONTENDERS)]
    print(f"\n{layout([*medians(out), [''] * len(seen), *medians(into), seen])}\n")
    print(f"Medians of {SETTINGS.rounds} rounds, just measured with rootless Podman. `make bench` gives more.")


if __name__ == "__main__":
    main()
