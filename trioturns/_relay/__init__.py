"""Links between nodes. The relay carries frames fast, and decides nothing."""
