// Numbers, times and the server's messages, as people read them.

export function count(number, noun = "", digits = 0) {
  const figure = number.toLocaleString("en", { maximumFractionDigits: digits });
  return noun ? `${figure} ${noun}${number === 1 ? "" : "s"}` : figure;
}

export function rate(perSecond) {
  return count(perSecond, "", perSecond < 10 ? 1 : 0);
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const value = bytes / 1024 ** power;
  return `${count(value, "", value < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${count(seconds / 3600, "", 1)} h` : `${count(seconds / 86_400, "", 1)} days`;
}

export function moment(unixSeconds) {
  const style = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
  return new Date(unixSeconds * 1000).toLocaleString(undefined, style);
}

/** A first word that may be a name, such as a file's, keeps its case. */
export function sentence(message) {
  const text = message.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase());
  return /[.?…]$/.test(text) ? text : `${text}.`;
}

export function joined(...parts) {
  return parts.filter(Boolean).join(" · ");
}
