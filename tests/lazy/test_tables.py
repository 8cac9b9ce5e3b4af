"""Threads share the tables that stand before the cache."""

import threading

from stagec.frontend.tables import ProgramTable


def test_a_table_is_listed_while_another_thread_adds_to_it():
    table, waiting = ProgramTable(), []
    other = threading.Thread(target=table.add, args=["third", 3])

    class Key:
        def __hash__(self):
            if waiting:  # Threads may take turns wherever Python code runs.
                waiting.pop().start()
                other.join(0.05)
            return 0

    table.add(Key(), 1)
    table.add(Key(), 2)
    waiting.append(other)
    assert table.functions() == [1, 2]
    other.join()
    assert table.functions() == [1, 2, 3]
