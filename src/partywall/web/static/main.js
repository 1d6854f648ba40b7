import "./forms.js";
import { keepCurrent } from "./refresh.js";
import { announceAnyPending } from "./messages.js";
import { isCustomer, secret } from "./server.js";

// A customer's page always arrives signed out, and is then fetched again with the key.
if (isCustomer && secret.get()) document.getElementById("sign-in").hidden = true;
announceAnyPending();
keepCurrent();
