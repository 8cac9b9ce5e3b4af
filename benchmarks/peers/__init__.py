"""Models and operators on the runtimes that stagec is compared with."""
