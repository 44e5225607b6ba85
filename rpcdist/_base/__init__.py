"""What every layer shares: errors, configuration, the facts about members, and capabilities."""
