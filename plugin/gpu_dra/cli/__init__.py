"""The commands. Only this package reads flags and wires objects together."""
