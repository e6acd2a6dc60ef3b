// The details that open under a container's row: its counts, and a form that explains a destination.

import { type FormEvent, type ReactNode, useState } from "react";

import type { Peer } from "./bus";
import { capitalised, formatCount } from "./format";
import { CONTAINER, type Container, type Counts, type Explanation, isMultinode, type Model } from "./model";
import { ModeSwitch } from "./ModeSwitch";
import {
  Button,
  DescriptionList,
  DescriptionListDescription,
  DescriptionListGroup,
  DescriptionListTerm,
  HelperText,
  HelperTextItem,
  TextInput,
} from "./patternfly";
import { Ports } from "./Ports";
import { Lines } from "./Section";
import { useAction } from "./useAction";

const WAYS: Record<string, string> = {
  host: "by a socket of the host’s",
  remote: "with containers on other nodes",
  pair: "as pairs with neighbours",
  sockmap: "as pairs joined by sockmap",
};

function Item({ term, children }: { term: string; children: ReactNode }): ReactNode {
  return (
    <DescriptionListGroup>
      <DescriptionListTerm>{term}</DescriptionListTerm>
      <DescriptionListDescription>{children}</DescriptionListDescription>
    </DescriptionListGroup>
  );
}

function CountList(props: { term: string; counts: Counts; reasons: Record<string, string> }): ReactNode {
  const lines = Object.entries(props.counts)
    .sort(([, a], [, b]) => b - a)
    .map(([reason, count]) => `${formatCount(count)} because ${props.reasons[reason] ?? reason}`);
  return (
    lines.length > 0 && (
      <Item term={props.term}>
        <Lines lines={lines} />
      </Item>
    )
  );
}

function Verdict({ destination, explanation }: { destination: string; explanation: Explanation }): ReactNode {
  const [switched, , text, network, , , way] = explanation;
  return (
    <HelperTextItem variant={switched ? "success" : "warning"}>
      {destination}: {switched ? `Switched (${way}), through ${network}: ${text}` : `Not switched: ${text}`}
    </HelperTextItem>
  );
}

/** An answer shows only as long as the destination and the mode are those that it was given for. */
function Explain({ daemon, container }: { daemon: Peer; container: Container }): ReactNode {
  const [destination, setDestination] = useState("");
  const [answer, setAnswer] = useState<{ question: string; explanation?: Explanation }>();
  const { busy, problem, run } = useAction();
  const question = `${container.Mode} ${destination.trim()}`;
  const submit = (event: FormEvent): void => {
    event.preventDefault();
    setAnswer({ question });
    run(async () => {
      const explanation = await daemon.call<Explanation>(container.path, CONTAINER, "Explain", "s", destination.trim());
      setAnswer({ question, explanation });
    });
  };
  const current = answer?.question === question ? answer : undefined;
  return (
    <form className="bypass-inline-form" onSubmit={submit}>
      <TextInput
        aria-label="Destination"
        placeholder="192.0.2.1:443"
        value={destination}
        onChange={(_, text) => setDestination(text)}
      />
      <Button type="submit" variant="secondary" isDisabled={busy || !destination.trim()}>
        Explain
      </Button>
      <HelperText isLiveRegion>
        {current && problem && <HelperTextItem variant="error">{capitalised(problem)}</HelperTextItem>}
        {current?.explanation && <Verdict destination={destination.trim()} explanation={current.explanation} />}
      </HelperText>
    </form>
  );
}

export function Details({ daemon, container, model }: { daemon: Peer; container: Container; model: Model }): ReactNode {
  const reasons = model.manager.Reasons;
  const multinode = model.networks.some((network) => isMultinode(network) && network.Containers.includes(container.Id));
  const { path, Name, ModeLimit } = container;
  return (
    <div className="bypass-details">
      <DescriptionList orientation={{ md: "horizontal" }} isCompact>
        <Item term="ID">{container.Id.slice(0, 12)}</Item>
        <Item term="Addresses">
          <Lines lines={container.Addresses} />
        </Item>
        <Item term="Ports">
          <Ports daemon={daemon} container={container} />
        </Item>
        {container.Guard && <Item term="Guard">{`${capitalised(container.Guard)}: ${container.GuardText}`}</Item>}
        {container.Supervised && (
          <Item term="Mode limit">
            <ModeSwitch
              daemon={daemon}
              path={path}
              iface={CONTAINER}
              label={`Mode limit of ${Name}`}
              mode={multinode || ModeLimit !== "multinode" ? ModeLimit : "full"}
              multinode={multinode}
            />
          </Item>
        )}
      </DescriptionList>
      <DescriptionList orientation={{ md: "horizontal" }} isCompact>
        <Item term="Switched">
          <Lines
            lines={Object.entries(container.Ways)
              .sort()
              .map(([way, count]) => `${formatCount(count)} ${WAYS[way] ?? way}`)}
          />
        </Item>
        <CountList term="Left alone" counts={container.Left} reasons={reasons} />
        <CountList term="Relayed" counts={container.Relayed} reasons={reasons} />
        <CountList term="Refused" counts={container.Refused} reasons={reasons} />
        <Item term="Destination">
          <Explain daemon={daemon} container={container} />
        </Item>
      </DescriptionList>
    </div>
  );
}
