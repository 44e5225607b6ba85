"""Who sends what to whom, and when. Nothing here touches a socket or an array, so it runs in a simulation too."""
