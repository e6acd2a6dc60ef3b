// A network's policy. Each change holds at once.

import { type FormEvent, type ReactNode, useState } from "react";

import type { Peer } from "./bus";
import { capitalised, formatCount } from "./format";
import { NETWORK, type Network, type Policy } from "./model";
import { Toggles } from "./ModeSwitch";
import { Alert, Button, Form, FormGroup, Modal, ModalBody, ModalFooter, ModalHeader } from "./patternfly";
import { Table, Tbody, Td, TextInput, Tr } from "./patternfly";
import { Head, MAX_ROWS, Note } from "./Section";
import { useAction } from "./useAction";
import { type Arguments, usePoll } from "./usePoll";

const LISTS: Record<string, string> = {
  allow: "Containers may connect only to these. The first rule refuses all else.",
  deny: "Containers may not connect to these, even if they are allowed.",
  "allow-from": "Only these clients may connect. The first rule refuses all others.",
  "deny-from": "These clients may not connect, even if they are allowed.",
};
const MODES = { enforce: "Refuses what the rules forbid.", audit: "Refuses nothing, and logs what it would." };
const QUESTION: Arguments = ["u", MAX_ROWS];

function Rules(props: { policy: Policy; onRemove: (list: string, rule: string) => void }): ReactNode {
  const [, lengths, rules] = props.policy;
  const notes = Object.entries(lengths).flatMap(([list, length]) => {
    if (length === 0) return `The list ${list} is empty, so it allows nothing.`;
    return length > MAX_ROWS ? `The list ${list} has ${formatCount(length)} rules; bypassctl policy prints all.` : [];
  });
  return (
    <div>
      {rules.length > 0 && (
        <Table aria-label="Rules" variant="compact">
          <Head texts={["List", "Rule", "Until"]} numbers={["Actions"]} />
          <Tbody>
            {rules.map(([list, rule, until]) => (
              <Tr key={`${list} ${rule}`}>
                <Td dataLabel="List">{list}</Td>
                <Td dataLabel="Rule" className="bypass-name">
                  {rule}
                </Td>
                <Td dataLabel="Until">{until ? new Date(until * 1000).toLocaleString() : "–"}</Td>
                <Td dataLabel="Actions" className="bypass-number">
                  <Button
                    variant="link"
                    isInline
                    aria-label={`Remove ${rule} from ${list}`}
                    onClick={() => props.onRemove(list, rule)}
                  >
                    Remove
                  </Button>
                </Td>
              </Tr>
            ))}
          </Tbody>
        </Table>
      )}
      {notes.map((note) => (
        <Note key={note}>{note}</Note>
      ))}
    </div>
  );
}

export function PolicyDialog(props: { daemon: Peer; network: Network; onClose: () => void }): ReactNode {
  const { daemon, network, onClose } = props;
  const [policy, setPolicy] = useState<Policy>();
  const [[list, text], setDraft] = useState(["deny", ""]);
  const [notices, setNotices] = useState<string[]>([]);
  const stale = usePoll(daemon, "GetPolicy", setPolicy, QUESTION, [network.path, NETWORK]);
  const { busy, problem = stale, run } = useAction();
  const change = async (method: string, ...call: Arguments): Promise<void> => {
    setNotices([]);
    setNotices(...(await daemon.call<[string[]]>(network.path, NETWORK, method, ...call)));
    setPolicy(await daemon.call<Policy>(network.path, NETWORK, "GetPolicy", ...QUESTION));
  };
  const add = (event: FormEvent): void => {
    event.preventDefault();
    run(async () => {
      await change("AddRules", "sast", list, [text], 0);
      setDraft([list, ""]);
    });
  };
  return (
    <Modal isOpen variant="medium" onClose={onClose} aria-labelledby="policy-title">
      <ModalHeader title={`Policy of ${network.Name}`} labelId="policy-title" />
      <ModalBody>
        <Form onSubmit={add}>
          <FormGroup label="Add rules" role="group">
            <Toggles label="List" choices={LISTS} chosen={list} onChoose={(chosen) => setDraft([chosen, text])} />
            <Note>{LISTS[list]}</Note>
            <div className="bypass-inline-form">
              <TextInput
                aria-label="Rules to add"
                placeholder="pypi.org:443, 192.0.2.0/24"
                value={text}
                onChange={(_, typed) => setDraft([list, typed])}
              />
              <Button type="submit" variant="secondary" isDisabled={busy || !text.trim()}>
                Add
              </Button>
              <div aria-live="polite">
                {problem && <Alert variant="danger" isInline isPlain title={capitalised(problem)} />}
                {notices.map((notice) => (
                  <Alert key={notice} variant="info" isInline isPlain title={notice} />
                ))}
              </div>
            </div>
          </FormGroup>
          {policy && (
            <FormGroup label="Mode" role="group">
              <Toggles
                label="Mode of the policy"
                choices={MODES}
                chosen={policy[0]}
                onChoose={(mode) => run(() => change("SetPolicyMode", "s", mode))}
              />
              {Object.keys(policy[1]).length === 0 && <Note>There are no rules, so all is allowed.</Note>}
            </FormGroup>
          )}
          {policy && (
            <Rules policy={policy} onRemove={(from, rule) => run(() => change("RemoveRules", "sas", from, [rule]))} />
          )}
        </Form>
      </ModalBody>
      <ModalFooter>
        <Button variant="secondary" onClick={onClose}>
          Done
        </Button>
      </ModalFooter>
    </Modal>
  );
}
