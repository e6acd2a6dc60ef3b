"""Runs the same transfers on a stock network, a bypass network and the host's, and shows them side by side."""

from results import Settings, Summary, Table, layout, number
from rig import BYPASS, FAR_IP, HOST, STOCK, Network, rig, say
from speed import TCP, Race, outbound, published

NETWORKS = (STOCK, BYPASS, HOST)
FIGURES = {name: TCP[name] for name in ("upload, Gbit/s", "download, Gbit/s", "round trips/s")}
SETTINGS = Settings(rounds=3, seconds=1, scale=1)


def medians(table: Table) -> list[list[str]]:
    lines = [[table.title, *table.columns]]
    for figure, row in table.rows.items():
        summaries = map(Summary.of, row.values())
        lines.append([f"  {figure}", *(number(summary.median) if summary else "failed" for summary in summaries)])
    return lines


def address_seen(network: Network) -> str:
    with published(network) as client:
        report = client.iperf(1, "--get-server-output")
    return str(report["server_output_json"]["start"]["accepted_connection"]["host"])


def main() -> None:
    with rig("demo"):
        [out] = Race("From a container to another machine", outbound, NETWORKS, FIGURES)(SETTINGS)
        [into] = Race(f"From {FAR_IP} to a published port", published, NETWORKS, FIGURES)(SETTINGS)
        say("Asking each server who its client is")
        seen = ["  address that the server saw", *map(address_seen, NETWORKS)]
    print(f"\n{layout([*medians(out), [''] * len(seen), *medians(into), seen])}\n")
    print(f"Medians of {SETTINGS.rounds} rounds, just measured with rootless Podman. `make bench` gives more.")


if __name__ == "__main__":
    main()
