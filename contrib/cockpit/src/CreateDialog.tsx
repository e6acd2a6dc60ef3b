import { type FormEvent, type ReactNode, useState } from "react";

import { capitalised } from "./format";
import { ModeChoice, MODES } from "./ModeSwitch";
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
const BLANK = { name: "", mode: "full", subnet: "", exclude: "", ipv6: false };
type Settings = typeof BLANK;

/** Podman and the plugin judge the values, so the dialog takes just what the command line takes. */
function command({ name, mode, subnet, exclude, ipv6 }: Settings): string[] {
  return [
    ...["podman", "network", "create", "--driver=bypass", `--opt=mode=${mode}`],
    ...subnet.split(/[\s,]+/).flatMap((range) => (range ? [`--subnet=${range}`] : [])),
    ...(exclude.trim() ? [`--opt=exclude=${exclude.trim()}`] : []),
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
  const input = (id: "name" | "subnet" | "exclude", placeholder?: string): ReactNode => (
    <TextInput id={id} value={settings[id]} placeholder={placeholder} onChange={(_, text) => set({ [id]: text })} />
  );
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
            <ModeChoice label="Mode" mode={settings.mode} onChoose={(mode) => set({ mode })} />
          </Field>
          <Field id="subnet" label="Subnet" help="Such as 10.90.0.0/24.">
            {input("subnet", "Automatic")}
          </Field>
          <Field id="exclude" label="Exclude" help="Connections to these addresses and ranges stay on the bridge.">
            {input("exclude", "None")}
          </Field>
          <FormGroup hasNoPaddingTop>
            <Checkbox id="ipv6" label="Add IPv6" isChecked={settings.ipv6} onChange={(_, ipv6) => set({ ipv6 })} />
          </FormGroup>
        </Form>
      </ModalBody>
      <ModalFooter>
        <Button type="submit" form="create" isLoading={busy} isDisabled={busy || !settings.name.trim()}>
          Create
        </Button>
        <Button variant="link" onClick={onClose}>
          Cancel
        </Button>
      </ModalFooter>
    </Modal>
  );
}
