"use strict";

/** Pans and zooms `world` within `canvas`, by mouse, wheel and touch. */
class Camera {
  x = 0;
  y = 0;
  scale = 1;
  /** Whether the pointer has moved since it was pressed, so that its release is no click. */
  dragged = false;
  #pointers = new Map();

  constructor(canvas, world) {
    this.canvas = canvas;
    this.world = world;
    canvas.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button === 0) this.#pointers.set(event.pointerId, this.#point(event));
      this.dragged = false;
    });
    addEventListener("pointermove", (event) => this.#drag(event));
    for (const end of ["pointerup", "pointercancel"]) {
      addEventListener(end, (event) => this.#pointers.delete(event.pointerId));
    }
  }

  get view() {
    return this.canvas.getBoundingClientRect();
  }

  pan(dx, dy) {
    this.x += dx;
    this.y += dy;
    this.world.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
  }

  /** Zooms about a point of the canvas. */
  zoom(factor, [x, y] = [this.view.width / 2, this.view.height / 2]) {
    const scale = Math.min(Math.max(this.scale * factor, 1e-4), 4);
    const ratio = scale / this.scale;
    this.scale = scale;
    this.pan((x - this.x) * (1 - ratio), (y - this.y) * (1 - ratio));
  }

  /** Shows an area whole. If that takes a scale below `least`, shows its top around `focus`. */
  fit([x, y, width, height], least = 0, focus = x + width / 2) {
    const view = this.view, margin = 20;
    const across = (view.width - 2 * margin) / width, down = (view.height - 2 * margin) / height;
    this.scale = Math.max(Math.min(across, down, 1.2), least, 1e-4);
    this.x = view.width / 2 - (across < this.scale ? focus : x + width / 2) * this.scale;
    this.y = Math.max((view.height - height * this.scale) / 2, margin) - y * this.scale;
    this.pan(0, 0);
  }

  /** Moves no further than it takes to have an area in view. */
  include([x, y, width, height]) {
    const shift = (start, size, room) =>
      Math.max(20 - start, Math.min(0, room - 20 - start - size));
    const { scale, view } = this;
    this.pan(
      shift(this.x + x * scale, width * scale, view.width),
      shift(this.y + y * scale, height * scale, view.height),
    );
  }

  /** Puts an area in the middle, at a scale at which its text can be read. */
  center([x, y, width, height]) {
    this.scale = Math.max(this.scale, 0.9);
    this.x = this.view.width / 2 - (x + width / 2) * this.scale;
    this.y = this.view.height / 2 - (y + height / 2) * this.scale;
    this.pan(0, 0);
  }

  #point(event) {
    return [event.clientX - this.view.left, event.clientY - this.view.top];
  }

  #wheel(event) {
    event.preventDefault();
    const unit = event.deltaMode ? 30 : 1;
    const dx = event.deltaX * unit, dy = event.deltaY * unit;
    if (event.ctrlKey || event.metaKey) {
      this.zoom(Math.exp(-Math.min(Math.max(dy, -30), 30) / 100), this.#point(event));
    } else {
      this.pan(-dx, -dy);
    }
  }

  #drag(event) {
    const from = this.#pointers.get(event.pointerId);
    if (!from) return;
    const to = this.#point(event);
    const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
    if (!this.dragged && distance(from, to) < 4) return;
    this.dragged = true;
    this.#pointers.set(event.pointerId, to);
    const other = [...this.#pointers.values()].find((point) => point !== to);
    if (other) this.zoom(distance(to, other) / (distance(from, other) || 1), other);
    else this.pan(to[0] - from[0], to[1] - from[1]);
  }
}

