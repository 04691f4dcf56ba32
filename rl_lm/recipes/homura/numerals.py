"""Spells out numbers and signs, so that `1987` costs as many syllables as saying it."""

import re

from rl_lm.extras import library

_SIGNS = {
  "%": {"en": "percent", "de": "Prozent", "es": "por ciento", "zh": "百分之"},
  "&": {"en": "and", "de": "und", "es": "y", "zh": "和"},
  "+": {"en": "plus", "de": "plus", "es": "más", "zh": "加"},
  "=": {"en": "equals", "de": "gleich", "es": "igual", "zh": "等于"},
  "@": {"en": "at", "de": "at", "es": "arroba", "zh": "艾特"},
  "°": {"en": "degrees", "de": "Grad", "es": "grados", "zh": "度"},
  "$": {"en": "dollars", "de": "Dollar", "es": "dólares", "zh": "美元"},
  "€": {"en": "euros", "de": "Euro", "es": "euros", "zh": "欧元"},
  "£": {"en": "pounds", "de": "Pfund", "es": "libras", "zh": "英镑"},
  "¥": {"en": "yen", "de": "Yen", "es": "yenes", "zh": "元"},
}
# The marks between thousands, the decimal mark, and the word for that.
_MARKS = {
  "en": (",", ".", "point"),
  "de": (".", ",", "Komma"),
  "es": (".,", ",", "coma"),  # Spain has 1.000 and Mexico 1,000.
  "zh": (",", ".", "点"),
}
_MOST_DIGITS = 12


def spelled_out(text: str, language: str) -> str:
  """Returns the text with words in place of its digits and of signs such as `%`."""
  thousands, decimal, point = _MARKS[language]
  number = (
    rf"(\d{{1,3}}(?:[{thousands}]\d{{3}})+(?!\d)|\d+)(?:[{decimal}](\d+))?"
    r"((?:st|nd|rd|th|s)\b|(?=(年))|)"
  )

  def spell(match: re.Match[str]) -> str:
    whole, fraction, ending, year_sign = match.groups()
    digits = re.sub(r"\D", "", whole)
    may_be_year = len(whole) == 4 and not fraction
    if len(digits) > _MOST_DIGITS or not int(digits[0]) or (may_be_year and year_sign):
      words = _one_by_one(digits, language)
    elif language == "en" and ending not in ("", "s"):
      words = _words(int(digits), language, "ordinal")
    else:
      is_year = may_be_year and language in ("en", "de") and 1100 <= int(digits) < 2100
      words = _words(int(digits), language, "year" if is_year else "cardinal")
    return f" {words} {point} {_one_by_one(fraction, language)} " if fraction else f" {words} "

  signs = {ord(sign): f" {words[language]} " for sign, words in _SIGNS.items()}
  return re.sub(number, spell, text).translate(signs)


def _one_by_one(digits: str, language: str) -> str:
  return " ".join(_words(int(digit), language) for digit in digits)


def _words(number: int, language: str, form: str = "cardinal") -> str:
  if language == "zh":
    return library("cn2an", "homura").an2cn(number)
  return library("num2words", "homura").num2words(number, lang=language, to=form)
