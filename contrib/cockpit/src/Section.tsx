// The parts that the page's lists share.

import type { ReactNode } from "react";

import {
  Card,
  CardBody,
  CardHeader,
  CardTitle,
  EmptyState,
  EmptyStateBody,
  SearchInput,
  Th,
  Thead,
  Tr,
} from "./patternfly";

export function Section(props: { title: string; actions?: ReactNode; children: ReactNode }): ReactNode {
  return (
    <Card component="section" aria-label={props.title} isPlain className="bypass-section">
      <CardHeader actions={{ actions: props.actions, hasNoOffset: true }}>
        <CardTitle component="h2">{props.title}</CardTitle>
      </CardHeader>
      <CardBody>{props.children}</CardBody>
    </Card>
  );
}

/** A longer list shows only its first rows, and is searched. */
export const MAX_ROWS = 50;

export function Filter(props: { of: string; text: string; onChange: (text: string) => void }): ReactNode {
  return (
    <SearchInput
      aria-label={`Filter ${props.of}`}
      placeholder="Filter"
      value={props.text}
      onChange={(_, text) => props.onChange(text)}
      onClear={() => props.onChange("")}
    />
  );
}

export function Nothing({ title, children }: { title: string; children: ReactNode }): ReactNode {
  return (
    <EmptyState titleText={title} headingLevel="h3" variant="xs">
      <EmptyStateBody>{children}</EmptyStateBody>
    </EmptyState>
  );
}

export function Lines({ lines }: { lines: string[] }): ReactNode {
  return <div>{lines.length ? lines.map((line) => <div key={line}>{line}</div>) : "–"}</div>;
}

export function Note({ children }: { children: ReactNode }): ReactNode {
  return <div className="bypass-note">{children}</div>;
}

/** A table's head. `numbers` are the columns at its end, which align to the right. */
export function Head(props: { texts: string[]; numbers?: string[]; expandable?: boolean }): ReactNode {
  return (
    <Thead>
      <Tr>
        {props.expandable && <Th screenReaderText="Details" />}
        {props.texts.map((title) => (
          <Th key={title} modifier="wrap">
            {title}
          </Th>
        ))}
        {props.numbers?.map((title) => (
          <Th key={title} modifier="wrap" className="bypass-number">
            {title}
          </Th>
        ))}
      </Tr>
    </Thead>
  );
}
