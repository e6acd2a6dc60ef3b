import { type ReactNode, useEffect, useState } from "react";

import { messageOf, type Peer } from "./bus";
import { formatCount } from "./format";
import { type Endpoint, MANAGER, type Network, ROOT } from "./model";
import { Alert, EmptyState, Spinner, Table, Tbody, Td, Tr } from "./patternfly";
import { Filter, Head, MAX_ROWS, Note, Nothing, Section } from "./Section";
import { useHidden } from "./usePoll";

const TEXTS = ["Container", "Address", "Aliases", "Node", "Network"];
const CLASSES = ["bypass-name", "bypass-address"];
/** The least time between two requests, however fast the catalog changes or the user types. */
const PAUSE_MS = 250;

interface Found {
  /** The filter and the revisions that this result answers. */
  question: string;
  endpoints?: Endpoint[];
  total?: number;
  problem?: string;
}

/** The daemon filters and cuts the list, so that a catalog of any size costs the page one short answer. */
function useEndpoints(daemon: Peer, filter: string, revisions: string): Found {
  const hidden = useHidden();
  const [found, setFound] = useState<Found>({ question: "" });
  const [busy, setBusy] = useState(false);
  const question = `${revisions} ${filter}`;

  useEffect(() => setFound((old) => ({ ...old, question: "" })), [daemon]);
  useEffect(() => {
    if (hidden || busy || found.question === question) return;
    setBusy(true);
    daemon
      .call<[Endpoint[], number]>(ROOT, MANAGER, "ListEndpoints", "su", filter, MAX_ROWS)
      .then(([endpoints, total]) => setFound({ question, endpoints, total }))
      .catch((error: unknown) => setFound((old) => ({ ...old, question, problem: messageOf(error) })))
      .finally(() => setTimeout(() => setBusy(false), PAUSE_MS));
  }, [daemon, filter, question, hidden, busy, found.question]);
  return found;
}

function List({ endpoints }: { endpoints: Endpoint[] }): ReactNode {
  return (
    <Table aria-label="Endpoints" variant="compact">
      <Head texts={TEXTS} />
      <Tbody>
        {endpoints.map(([network, node, container, aliases, address], row) => (
          <Tr key={row}>
            {[container, address, aliases.join(", ") || "–", node, network].map((text, column) => (
              <Td key={column} dataLabel={TEXTS[column]} className={CLASSES[column]}>
                {text}
              </Td>
            ))}
          </Tr>
        ))}
      </Tbody>
    </Table>
  );
}

export function Endpoints({ daemon, networks }: { daemon: Peer; networks: Network[] }): ReactNode {
  const [filter, setFilter] = useState("");
  const revisions = networks.map(({ Id, Revision }) => `${Id}:${Revision}`).join();
  const { endpoints, total = 0, problem } = useEndpoints(daemon, filter.trim(), revisions);
  return (
    <Section title="Endpoints" actions={<Filter of="endpoints" text={filter} onChange={setFilter} />}>
      {problem && <Alert variant="warning" isInline isPlain title={`This list is not current: ${problem}`} />}
      {!endpoints ? (
        !problem && <EmptyState icon={Spinner} variant="xs" />
      ) : total > 0 ? (
        <List endpoints={endpoints} />
      ) : filter.trim() ? (
        <Nothing title="No matching endpoints">Change or clear the filter.</Nothing>
      ) : (
        <Nothing title="No endpoints">
          Each TCP port on which a container listens appears here, from every node.
        </Nothing>
      )}
      {total > MAX_ROWS && (
        <Note>
          These are {MAX_ROWS} of {formatCount(total)} endpoints. Use the filter to find others.
        </Note>
      )}
    </Section>
  );
}
