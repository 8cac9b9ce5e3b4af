// Opens bodies, shows details and searches. Names reach the document only as `textContent`.

const SHEET_GAP = 70, READABLE = 0.8;
const byId = (id) => document.getElementById(id);
const camera = new Camera(byId("canvas"), byId("world"));
const sheets = JSON.parse(byId("data").textContent);
const boxes = sheets.flatMap((sheet) => sheet.boxes);
/** The box or the sheet that each element which takes clicks stands for. */
const owners = new Map();
let matches = [], currentMatch = -1, selected = null;

function add(parent, tag, text = "", attributes = {}) {
  const element = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  element.textContent = text;
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function addToggle(parent, x, y, sign) {
  const toggle = add(parent, "g", "", { class: "toggle", transform: `translate(${x} ${y})` });
  add(toggle, "circle", "", { r: 8 });
  return add(toggle, "text", sign, { y: 4.5 });
}

function connect() {
  document.querySelectorAll(".sheet").forEach((element, number) => {
    const sheet = Object.assign(sheets[number], { element, isOpen: number === 0, x: 0, y: 0 });
    sheet.wireElements = element.querySelectorAll(".wire");
    element.querySelectorAll(".box").forEach((element, place) => {
      const box = Object.assign(sheet.boxes[place], { element, sheet, place });
      owners.set(element, box);
      box.bodies = box.opens.map((body) => sheets[body]);
      for (const body of box.bodies) body.caller ??= box;
      if (box.bodies.length) box.sign = addToggle(element, box.bounds[2] - 14, 13, "+");
    });
    if (number > 0) {
      owners.set(element.querySelector(".header"), sheet);
      addToggle(element.querySelector(".header"), sheet.width - 18, 17, "−");
    }
  });
  byId("open-all").hidden = byId("close-all").hidden = sheets.length === 1;
}

function areaOf({ sheet, bounds: [x, y, width, height] }) {
  return [sheet.x + x, sheet.y + y, width, height];
}

function areaOfSheets(shown) {
  const most = (measure) => shown.reduce((found, s) => Math.max(found, measure(s)), -Infinity);
  const x = -most((s) => -s.x), y = -most((s) => -s.y);
  return [x, y, most((s) => s.x + s.width) - x, most((s) => s.y + s.height) - y];
}

/** Puts each open body in the column right of its caller's, with a beam from the caller. */
function arrange() {
  const columns = [[sheets[0]]];
  sheets[0].column = 0;
  for (const sheet of sheets.slice(1)) {
    sheet.isOpen &&= sheet.caller.sheet.isOpen;
    sheet.element.classList.toggle("open", sheet.isOpen);
    if (!sheet.isOpen) continue;
    sheet.column = sheet.caller.sheet.column + 1;
    (columns[sheet.column] ??= []).push(sheet);
  }
  byId("beams").replaceChildren();
  for (let column = 1; column < columns.length; column++) {
    const [left, , width] = areaOfSheets(columns[column - 1]);
    const level = (sheet) => areaOf(sheet.caller)[1];
    const turn = (sheet) => sheet.caller.bodies.indexOf(sheet);
    let bottom = 0;
    for (const sheet of columns[column].sort((a, b) => level(a) - level(b) || turn(a) - turn(b))) {
      sheet.x = left + width + SHEET_GAP;
      sheet.y = Math.max(bottom, level(sheet) - Math.min(sheet.height / 2, 400));
      bottom = sheet.y + sheet.height + SHEET_GAP / 2;
      sheet.element.setAttribute("transform", `translate(${sheet.x} ${sheet.y})`);
      addBeam(sheet);
    }
  }
  for (const box of boxes) if (box.sign) box.sign.textContent = isOpen(box) ? "−" : "+";
  if (selected && !selected.sheet.isOpen) select(null);
}

function addBeam(sheet) {
  const [x, y, width, height] = areaOf(sheet.caller), parent = sheet.caller.sheet;
  const edge = parent.x + parent.width, bottom = sheet.y + Math.min(sheet.height - 8, 800);
  const d = `M${x + width} ${y + 4}H${edge}L${sheet.x} ${sheet.y + 8}V${bottom}`;
  add(byId("beams"), "path", "", { d: `${d}L${edge} ${y + height - 4}H${x + width}z` });
}

function isOpen(box) {
  return box.bodies.every((body) => body.isOpen);
}

function toggle(box) {
  const opening = !isOpen(box);
  for (const body of box.bodies) Object.assign(body, { isOpen: opening, caller: box });
  arrange();
  if (!opening) return;
  const [x, y, width, height] = areaOfSheets(box.bodies), left = areaOf(box)[0];
  const room = (camera.view.width - 40) / (x + width - left);
  if (room < camera.scale) camera.zoom(Math.min(Math.max(room, 0.6) / camera.scale, 1));
  camera.include([left, y, x + width - left, height]);
  camera.include(areaOf(box));
}

/** Marks a box and its wires, and shows its details with one of its members unfolded. */
function select(box, shown = 0) {
  for (const element of document.querySelectorAll(".selected")) element.classList.remove("selected");
  selected = box;
  const panel = byId("details");
  panel.replaceChildren();
  panel.hidden = !box;
  if (!box) return;
  box.element.classList.add("selected");
  box.sheet.wires.forEach((ends, number) => {
    if (ends.includes(box.place)) box.sheet.wireElements[number].classList.add("selected");
  });
  add(panel, "h2", box.title);
  box.members.forEach(([name, facts], number) => {
    const section = add(panel, "details", "", number === shown ? { open: "" } : {});
    add(section, "summary", name);
    addFacts(add(section, "dl"), facts, box.sheet);
  });
  panel.scrollTop = shown ? panel.children[shown + 1].offsetTop : 0;
}

function addFacts(list, facts, sheet) {
  facts.forEach(([topic, text, place], number) => {
    if (topic !== facts[number - 1]?.[0]) add(list, "dt", topic);
    if (place === null) add(list, "dd", text);
    else add(add(list, "dd"), "button", text).onclick = () => reveal(sheet.boxes[place]);
  });
}

/** Goes to a box, opening the bodies that hold it. */
function reveal(box, member = 0) {
  for (let sheet = box.sheet; !sheet.isOpen; sheet = sheet.caller.sheet) sheet.isOpen = true;
  arrange();
  select(box, member);
  camera.center(areaOf(box));
}

function search() {
  const query = byId("search").value.trim().toLowerCase();
  const has = (text) => text.toLowerCase().includes(query);
  const tells = ([name, facts]) =>
    has(name) || facts.some(([, text, place]) => place === null && has(text));
  matches = [];
  for (const box of boxes) {
    const member = query ? box.members.findIndex(tells) : -1;
    const isMatch = member >= 0 || (query !== "" && has(box.title));
    box.element.classList.toggle("match", isMatch);
    if (isMatch) matches.push([box, Math.max(member, 0)]);
  }
  currentMatch = -1;
  const count = matches.length ? `${matches.length} found · Enter goes to the next` : "No match";
  byId("found").value = query ? count : "";
}

function stepThroughMatches(step) {
  if (!matches.length) return;
  currentMatch = (Math.max(currentMatch + step, -1) + matches.length) % matches.length;
  byId("found").value = `${currentMatch + 1} of ${matches.length}`;
  reveal(...matches[currentMatch]);
}

function fit(least) {
  const first = sheets[0].boxes.reduce((a, b) => (b.bounds[1] < a.bounds[1] ? b : a), boxes[0]);
  const focus = first && first.bounds[0] + first.bounds[2] / 2;
  camera.fit(areaOfSheets(sheets.filter((sheet) => sheet.isOpen)), least, focus);
}

function setAllOpen(isOpen) {
  for (const sheet of sheets.slice(1)) sheet.isOpen = isOpen;
  select(null);
  arrange();
  fit(READABLE);
}

byId("canvas").onclick = ({ target }) => {
  if (camera.dragged) return;
  const owner = owners.get(target.closest(".box, .header"));
  if (owner?.boxes) {
    toggle(owner.caller);
  } else {
    select(owner);
    if (owner) camera.include(areaOf(owner)); // The details may have taken the place where it was.
    if (owner?.sign && (!isOpen(owner) || target.closest(".toggle"))) toggle(owner);
  }
};
byId("open-all").onclick = () => setAllOpen(true);
byId("close-all").onclick = () => setAllOpen(false);
byId("zoom-in").onclick = () => camera.zoom(1.3);
byId("zoom-out").onclick = () => camera.zoom(1 / 1.3);
byId("fit").onclick = () => fit(0);
byId("search").oninput = search;
byId("search").onkeydown = (event) => {
  if (event.key === "Enter") stepThroughMatches(event.shiftKey ? -1 : 1);
  if (event.key === "Escape") event.target.blur(); // The other keys then steer the picture again.
};

const KEYS = {
  "/": () => byId("search").select(),
  "+": () => camera.zoom(1.3),
  "-": () => camera.zoom(1 / 1.3),
  ArrowUp: () => camera.pan(0, 80),
  ArrowDown: () => camera.pan(0, -80),
  ArrowLeft: () => camera.pan(80, 0),
  ArrowRight: () => camera.pan(-80, 0),
  Escape: () => select(null),
};
addEventListener("keydown", (event) => {
  if (event.target === byId("search") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (!Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  KEYS[event.key]();
});

connect();
fit(READABLE);
