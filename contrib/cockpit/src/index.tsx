import "@patternfly/react-core/dist/styles/base.css";

import { createRoot } from "react-dom/client";

import { App } from "./App";
import { followTheme } from "./theme";
// After PatternFly's own rules, which the components above bring in.
import "./panel.css";

followTheme();
createRoot(document.getElementById("app") as HTMLElement).render(<App />);
