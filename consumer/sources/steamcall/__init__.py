"""SteamCall Project events: a feed with finite history and no server checkpoint."""
