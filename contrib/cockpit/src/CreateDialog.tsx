import { type FormEvent, type ReactNode, useEffect, useRef, useState } from "react";

import { capitalised } from "./format";
import { MODES, Toggles } from "./ModeSwitch";
import {
  Alert,
  Button,
  Checkbox,
  Form,
  FormGroup,
  FormHelperText,
  HelperText,
  HelperTextItem,
  Modal,
  ModalBody,
  ModalFooter,
  ModalHeader,
  TextInput,
} from "./patternfly";
import { BLANK, createNetwork, removeNetwork, type Settings, type TEXTS } from "./podman";
import { useAction } from "./useAction";

const WAYS: Record<string, string> = {
  bridge: "Containers on this host talk over the bridge.",
  pair: "Once the bridge has allowed a connection, it becomes a loopback pair, which is faster.",
  sockmap: "As Pair, and faster still, but it needs the root helper bypassd-sockmap.socket.",
};

function Field(props: {
  id: string;
  label: string;
  help?: string;
  isRequired?: boolean;
  children: ReactNode;
}): ReactNode {
  return (
    <FormGroup label={props.label} fieldId={props.id} isRequired={props.isRequired}>
      {props.children}
      {props.help && (
        <FormHelperText>
          <HelperText>
            <HelperTextItem>{props.help}</HelperTextItem>
          </HelperText>
        </FormHelperText>
      )}
    </FormGroup>
  );
}

export function CreateDialog({ onClose }: { onClose: () => void }): ReactNode {
  const [settings, setSettings] = useState(BLANK);
  const { busy, problem, run } = useAction();
  const set = (change: Partial<Settings>): void => setSettings((old) => ({ ...old, ...change }));
  const input = (id: keyof typeof TEXTS, placeholder?: string): ReactNode => (
    <TextInput id={id} value={settings[id]} placeholder={placeholder} onChange={(_, text) => set({ [id]: text })} />
  );
  const multinode = settings.mode === "multinode";
  const complete = settings.name.trim() && (!multinode || settings.cluster_subnet.trim());
  const isCancelled = useRef(false);
  const cancel = (): void => {
    isCancelled.current = true;
    onClose();
  };
  const submit = (event: FormEvent): void => {
    event.preventDefault();
    if (busy) return;
    run(async () => {
      await createNetwork(settings);
      // A killed Podman could leave a lease in Consul, so it runs to its end.
      if (isCancelled.current) await removeNetwork(settings.name);
      else onClose();
    });
  };
  const alert = useRef<HTMLDivElement>(null);
  useEffect(() => alert.current?.focus(), [problem]);

  return (
    <Modal isOpen variant="medium" position="top" onClose={cancel} aria-labelledby="title" elementToFocus="#name">
      <ModalHeader title="Create bypass network" labelId="title" />
      <ModalBody>
        <Form id="create" isHorizontal onSubmit={submit}>
          {problem && (
            <div ref={alert} tabIndex={-1}>
              <Alert variant="danger" isInline title="Podman did not create the network">
                <span className="bypass-output">{capitalised(problem)}</span>
              </Alert>
            </div>
          )}
          <Field id="name" label="Name" isRequired>
            {input("name")}
          </Field>
          <Field id="mode" label="Mode" help={MODES[settings.mode]}>
            <Toggles label="Mode" choices={MODES} chosen={settings.mode} onChoose={(mode) => set({ mode })} />
          </Field>
          {multinode && (
            <>
              <Field id="consul" label="Consul" help="Use the same Consul, name and cluster subnet on each host.">
                {input("consul", "http://HOST:8500")}
              </Field>
              <Field
                id="cluster_subnet"
                label="Cluster subnet"
                isRequired
                help="Each host leases a part. For IPv6, add a second range."
              >
                {input("cluster_subnet", "10.90.0.0/16")}
              </Field>
              <Field id="tokenFile" label="Token file" help="A file on this host, if Consul has ACLs.">
                {input("tokenFile", "None")}
              </Field>
              <Field id="advertise" label="Advertise" help="The IP[:PORT] at which other hosts reach this one.">
                {input("advertise", "Automatic")}
              </Field>
              <FormGroup hasNoPaddingTop>
                <Checkbox
                  id="encrypt"
                  label="Encrypt"
                  description="Without this, switched TCP between hosts is in the clear. Choose the same on each host."
                  isChecked={settings.encrypt}
                  onChange={(_, encrypt) => set({ encrypt })}
                />
              </FormGroup>
            </>
          )}
          <Field id="local" label="Neighbours" help={WAYS[settings.local]}>
            <Toggles label="Neighbours" choices={WAYS} chosen={settings.local} onChoose={(local) => set({ local })} />
          </Field>
          <Field id="subnet" label="Subnet" help="Such as 10.90.0.0/24.">
            {input("subnet", "Automatic")}
          </Field>
          <Field id="exclude" label="Exclude" help="Connections to these addresses and ranges stay on the bridge.">
            {input("exclude", "None")}
          </Field>
          <Field
            id="host_ports"
            label="Host ports"
            help="Containers reach these ports of the host’s loopback at host.containers.internal."
          >
            {input("host_ports", "None")}
          </Field>
          <FormGroup hasNoPaddingTop>
            <Checkbox id="ipv6" label="Add IPv6" isChecked={settings.ipv6} onChange={(_, ipv6) => set({ ipv6 })} />
          </FormGroup>
        </Form>
      </ModalBody>
      <ModalFooter>
        <Button type="submit" form="create" isLoading={busy} isDisabled={busy || !complete}>
          Create
        </Button>
        <Button variant="link" onClick={cancel}>
          Cancel
        </Button>
      </ModalFooter>
    </Modal>
  );
}
