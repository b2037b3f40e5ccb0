"""Work off the trio loop: commands, threads, processes and asyncio."""
