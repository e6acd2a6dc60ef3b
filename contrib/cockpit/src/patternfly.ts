// PatternFly's components, each from its own directory: the packages' top level would bundle the CSS of them all.

export { Alert } from "@patternfly/react-core/dist/esm/components/Alert";
export { Button } from "@patternfly/react-core/dist/esm/components/Button";
export { Card, CardBody, CardHeader, CardTitle } from "@patternfly/react-core/dist/esm/components/Card";
export { Checkbox } from "@patternfly/react-core/dist/esm/components/Checkbox";
export {
  DescriptionList,
  DescriptionListDescription,
  DescriptionListGroup,
  DescriptionListTerm,
} from "@patternfly/react-core/dist/esm/components/DescriptionList";
export {
  EmptyState,
  EmptyStateActions,
  EmptyStateBody,
  EmptyStateFooter,
} from "@patternfly/react-core/dist/esm/components/EmptyState";
export { Form, FormGroup, FormHelperText } from "@patternfly/react-core/dist/esm/components/Form";
export { HelperText, HelperTextItem } from "@patternfly/react-core/dist/esm/components/HelperText";
export { Label } from "@patternfly/react-core/dist/esm/components/Label";
export { Modal, ModalBody, ModalFooter, ModalHeader } from "@patternfly/react-core/dist/esm/components/Modal";
export { Page, PageSection } from "@patternfly/react-core/dist/esm/components/Page";
export { SearchInput } from "@patternfly/react-core/dist/esm/components/SearchInput";
export { Spinner } from "@patternfly/react-core/dist/esm/components/Spinner";
export { TextInput } from "@patternfly/react-core/dist/esm/components/TextInput";
export { ToggleGroup, ToggleGroupItem } from "@patternfly/react-core/dist/esm/components/ToggleGroup";
export { ExclamationCircleIcon } from "@patternfly/react-icons/dist/esm/icons/exclamation-circle-icon";
export { NetworkIcon } from "@patternfly/react-icons/dist/esm/icons/network-icon";
export { Table, Tbody, Td, Th, Thead, Tr } from "@patternfly/react-table/dist/esm/components/Table";
