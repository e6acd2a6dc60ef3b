import type { ReactNode } from "react";

import { capitalised } from "./format";
import { Alert, Button, Modal, ModalBody, ModalFooter, ModalHeader } from "./patternfly";
import { useAction } from "./useAction";

interface Props {
  title: string;
  /** The text of the button that goes ahead. */
  verb: string;
  children: ReactNode;
  work: () => PromiseLike<unknown>;
  onClose: () => void;
}

/** Asks before a step that cuts containers off, and stays open if that fails. */
export function Confirm({ title, verb, children, work, onClose }: Props): ReactNode {
  const { busy, problem, run } = useAction();
  const confirm = (): void =>
    run(async () => {
      await work();
      onClose();
    });
  return (
    <Modal isOpen variant="small" position="top" onClose={onClose} aria-labelledby="confirm">
      <ModalHeader title={title} labelId="confirm" titleIconVariant="warning" />
      <ModalBody className="bypass-output">
        {problem && (
          <Alert variant="danger" isInline isLiveRegion title={capitalised(problem)} className="bypass-trouble" />
        )}
        {children}
      </ModalBody>
      <ModalFooter>
        <Button variant="danger" isLoading={busy} isAriaDisabled={busy} onClick={confirm}>
          {verb}
        </Button>
        <Button variant="link" isDisabled={busy} onClick={onClose}>
          Cancel
        </Button>
      </ModalFooter>
    </Modal>
  );
}
