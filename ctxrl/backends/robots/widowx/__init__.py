"""A WidowX 250 behind the bridge_data_robot server, and a stand-in for both."""
