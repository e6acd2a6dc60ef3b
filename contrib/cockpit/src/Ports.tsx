// A container's published ports, which can be opened and closed while it runs.

import { type FormEvent, type ReactNode, useState } from "react";

import type { Peer } from "./bus";
import { capitalised, formatHostSide, formatPort } from "./format";
import { CONTAINER, type Container } from "./model";
import { Button, HelperText, HelperTextItem, TextInput } from "./patternfly";
import { MAX_ROWS, Note } from "./Section";
import { useAction } from "./useAction";

export function Ports({ daemon, container }: { daemon: Peer; container: Container }): ReactNode {
  const [mappings, setMappings] = useState("");
  const { busy, problem, run } = useAction();
  const call = (method: string, words: string[]): Promise<void> =>
    daemon.call(container.path, CONTAINER, method, "as", words);
  const publish = (event: FormEvent): void => {
    event.preventDefault();
    run(async () => {
      await call("Publish", mappings.trim().split(/\s+/));
      setMappings("");
    });
  };
  return (
    <>
      {container.Ports.slice(0, MAX_ROWS).map((port) => (
        <div key={formatPort(port)}>
          {formatPort(port)}{" "}
          <Button
            variant="link"
            isInline
            isDisabled={busy}
            aria-label={`Unpublish ${formatPort(port)}`}
            onClick={() => run(() => call("Unpublish", [`${formatHostSide(port)}/${port[0]}`]))}
          >
            Unpublish
          </Button>
        </div>
      ))}
      {container.Ports.length > MAX_ROWS && <Note>And {container.Ports.length - MAX_ROWS} more.</Note>}
      <form className="bypass-inline-form" onSubmit={publish}>
        <TextInput
          aria-label="Ports to publish"
          placeholder="8443:443"
          value={mappings}
          onChange={(_, text) => setMappings(text)}
        />
        <Button type="submit" variant="secondary" isDisabled={busy || !mappings.trim()}>
          Publish
        </Button>
        <HelperText isLiveRegion>
          {problem && <HelperTextItem variant="error">{capitalised(problem)}</HelperTextItem>}
        </HelperText>
      </form>
    </>
  );
}
