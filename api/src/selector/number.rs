//! Numeric literals, which JMS takes from Java.

use winnow::{
    Parser,
    combinator::{alt, opt, preceded},
    error::EmptyError,
    token::{one_of, take_while},
};

use super::{dialect::Dialect, expr::Expr};

const OUT_OF_RANGE: &str = "the number is out of range";

/// A literal as it is written.
pub(super) struct Literal<'a> {
    is_negative: bool,
    /// As its prefix says. Octal has none but a leading zero.
    radix: u32,
    digits: &'a str,
    suffix: Option<char>,
}

fn digits<'a>(radix: u32) -> impl Parser<&'a str, &'a str, EmptyError> {
    take_while(1.., move |c: char| c.is_digit(radix) || c == '_')
        .verify(|it: &str| !it.starts_with('_') && !it.ends_with('_'))
}

pub(super) fn literal<'a>(input: &mut &'a str) -> Result<Literal<'a>, EmptyError> {
    let mantissa =
        alt(((digits(10), opt(('.', opt(digits(10))))).void(), ('.', digits(10)).void()));
    let exponent = (one_of(['e', 'E']), opt(one_of(['+', '-'])), digits(10));
    let unsigned = alt((
        preceded(alt(("0x", "0X")), digits(16)).map(|digits| (16, digits)),
        preceded(alt(("0b", "0B")), digits(2)).map(|digits| (2, digits)),
        (mantissa, opt(exponent)).take().map(|digits| (10, digits)),
    ));
    let (sign, (radix, digits), suffix) =
        (opt('-'), unsigned, opt(one_of(['l', 'L', 'f', 'F', 'd', 'D']))).parse_next(input)?;
    Ok(Literal { is_negative: sign.is_some(), radix, digits, suffix })
}

impl Literal<'_> {
    pub fn value(&self, dialect: Dialect) -> Result<Expr, &'static str> {
        let digits = self.digits.replace('_', "");
        let signed = format!("{}{digits}", if self.is_negative { "-" } else { "" });
        let is_integer =
            matches!(self.suffix, None | Some('l' | 'L')) && !digits.contains(['.', 'e', 'E']);
        let radix = match self.radix {
            10 if !is_integer => {
                let number = match (self.suffix, dialect) {
                    (Some('f' | 'F'), Dialect::Jms) => signed.parse::<f32>().map(f64::from),
                    _ => signed.parse(),
                };
                return number
                    .ok()
                    .filter(|it| it.is_finite())
                    .map(Expr::Number)
                    .ok_or(OUT_OF_RANGE);
            }
            10 if !digits.starts_with('0') || dialect == Dialect::Original => {
                return signed.parse().map(Expr::Integer).map_err(|_| OUT_OF_RANGE);
            }
            10 if digits.contains(['8', '9']) => {
                return Err("a number that starts with 0 is octal, and has no digit 8 or 9");
            }
            10 => 8,
            radix => radix,
        };
        // These give all 64 bits, the sign among them.
        let bits = u64::from_str_radix(&digits, radix).map_err(|_| OUT_OF_RANGE)?.cast_signed();
        Ok(Expr::Integer(if self.is_negative { bits.wrapping_neg() } else { bits }))
    }
}
