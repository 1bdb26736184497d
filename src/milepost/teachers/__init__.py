"""Models that score a student's own tokens."""

from milepost.teachers.faculty import Faculty
from milepost.teachers.local import LocalTeacher
from milepost.teachers.protocol import Teacher
from milepost.teachers.served import ServedTeacher

__all__ = ["Faculty", "LocalTeacher", "ServedTeacher", "Teacher"]
