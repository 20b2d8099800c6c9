// A request as a shell command.

import { CHAT_URL } from "./api.js";

// Linux limits a program's argument to 128 KiB, and the shell's own printf has no such limit.
const LONGEST_ARGUMENT = 100_000;

/** The key itself is left out, since the command may be pasted anywhere. */
export function asCurl(body, needsKey) {
  const quoted = `'${JSON.stringify(body).replaceAll("'", "'\\''")}'`;
  let curl = `curl ${CHAT_URL} -H 'Content-Type: application/json'`;
  if (needsKey) curl += ' -H "Authorization: Bearer $OPENAI_API_KEY"';
  if (new Blob([quoted]).size < LONGEST_ARGUMENT) return `${curl} -d ${quoted}`;
  return `printf %s ${quoted} | ${curl} -d @-`;
}
