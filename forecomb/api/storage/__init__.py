"""The serializers of a saved combiner."""
