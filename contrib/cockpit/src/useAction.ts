import { useState } from "react";

import { messageOf } from "./bus";

interface Action {
  busy: boolean;
  problem: string | undefined;
  run: (work: () => Promise<void>) => void;
}

/** Something that the user asks for, which takes a while and may fail. */
export function useAction(): Action {
  const [busy, setBusy] = useState(false);
  const [problem, setProblem] = useState<string>();
  const run = (work: () => Promise<void>): void => {
    setBusy(true);
    setProblem(undefined);
    work()
      .catch((error: unknown) => setProblem(messageOf(error)))
      .finally(() => setBusy(false));
  };
  return { busy, problem, run };
}
