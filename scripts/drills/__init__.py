"""Kills, dead workers and long runs, through the real `main_ppo`."""
