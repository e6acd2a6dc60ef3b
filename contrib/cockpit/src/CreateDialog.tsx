import { type FormEvent, type ReactNode, useState } from "react";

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
import { useAction } from "./useAction";

const PODMAN_PREAMBLE = /^Error: (plugin .* failed: netavark: )?/;
const WAYS: Record<string, string> = {
  bridge: "Containers on this host talk over the bridge.",
  pair: "Once the bridge has allowed a connection, it becomes a loopback pair, which is faster.",
  sockmap: "As Pair, and faster still, but it needs the root helper bypassd-sockmap.socket.",
};
const TEXTS = {
  name: "",
  subnet: "",
  exclude: "",
  host_ports: "",
  consul: "",
  cluster_subnet: "",
  advertise: "",
  tokenFile: "",
};
const BLANK = { ...TEXTS, mode: "full", local: "bridge", ipv6: false };
type Settings = typeof BLANK;

/** Podman and the plugin judge the values, so the dialog takes just what the command line takes. */
function command(settings: Settings): string[] {
  const { name, mode, subnet, ipv6, tokenFile } = settings;
  const multinode = mode === "multinode";
  const options = [
    "mode",
    "local",
    "exclude",
    "host_ports",
    ...(multinode ? (["consul", "cluster_subnet", "advertise"] as const) : []),
  ] as const;
  return [
    // A token itself would show in the list of processes.
    ...(multinode && tokenFile.trim() ? ["env", `CONSUL_HTTP_TOKEN_FILE=${tokenFile.trim()}`] : []),
    ...["podman", "network", "create", "--driver=bypass"],
    ...subnet.split(/[\s,]+/).flatMap((range) => (range ? [`--subnet=${range}`] : [])),
    ...options.flatMap((option) => (settings[option].trim() ? [`--opt=${option}=${settings[option].trim()}`] : [])),
    ...(ipv6 ? ["--ipv6"] : []),
    ...["--", name.trim()],
  ];
}

function Field(props: { id: string; label: string; help?: string; children: ReactNode }): ReactNode {
  return (
    <FormGroup label={props.label} fieldId={props.id}>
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
  const submit = (event: FormEvent): void => {
    event.preventDefault();
    run(async () => {
      await cockpit.spawn(command(settings), { err: "message" });
      onClose();
    });
  };

  return (
    <Modal isOpen variant="medium" position="top" onClose={onClose} aria-labelledby="title" elementToFocus="#name">
      <ModalHeader title="Create bypass network" labelId="title" />
      <ModalBody>
        <Form id="create" isHorizontal onSubmit={submit}>
          {problem && (
            <Alert variant="danger" isInline isLiveRegion title="Podman did not create the network">
              <span className="bypass-output">{capitalised(problem.replace(PODMAN_PREAMBLE, ""))}</span>
            </Alert>
          )}
          <Field id="name" label="Name">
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
                help="Each host leases a part. For IPv6, add a second range."
              >
                {input("cluster_subnet", "10.90.0.0/16")}
              </Field>
              <Field id="tokenFile" label="Token file" help="A file on this host, if Consul has ACLs.">
                {input("tokenFile", "None")}
              </Field>
              <Field
                id="advertise"
                label="Advertise"
                help="The IP[:PORT] at which other hosts reach this one. Traffic between hosts is not encrypted."
              >
                {input("advertise", "Automatic")}
              </Field>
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
        <Button variant="link" onClick={onClose}>
          Cancel
        </Button>
      </ModalFooter>
    </Modal>
  );
}
