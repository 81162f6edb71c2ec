from .diagnostics import Diagnostics as Diagnostics
from .diagnostics import diagnose_avatar as diagnose_avatar
from .html import render_report as render_report
from .issues import Issue as Issue
from .issues import IssueCode as IssueCode
