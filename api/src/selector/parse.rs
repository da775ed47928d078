//! The grammar. It never backtracks past a word, so the first fault is the one to report.

use winnow::{
    Parser,
    ascii::{digit0, digit1, hex_digit1},
    combinator::{alt, opt, preceded},
    error::EmptyError,
    token::{one_of, take_while},
};

use super::{Comparison, Expr, like::Like};
use crate::limits::MAX_SELECTOR_DEPTH;

const KEYWORDS: [&str; 9] = ["NOT", "AND", "OR", "BETWEEN", "LIKE", "IN", "IS", "ESCAPE", "NULL"];

pub(super) struct Fault {
    pub bytes_left: usize,
    pub why: String,
}

type Parsed<T = Expr> = Result<T, Fault>;

/// What an expression is known to be before any message is seen.
#[derive(Clone, Copy, PartialEq)]
enum Type {
    Condition,
    Number,
    Text,
}

pub(super) fn selector(text: &str) -> Parsed {
    let mut input = Input { rest: text.trim_start(), depth: 0 };
    if input.rest.is_empty() {
        return Ok(Expr::Flag(true));
    }
    let expr = input.typed(Type::Condition, Input::any)?;
    if !input.rest.is_empty() {
        return Err(fault(input.rest, "expected an operator or the end"));
    }
    Ok(expr)
}

fn fault(at: &str, why: impl Into<String>) -> Fault {
    Fault { bytes_left: at.len(), why: why.into() }
}

fn require(wanted: Type, expr: &Expr, at: &str) -> Parsed<()> {
    let found = match expr {
        Expr::Header(_) => wanted,
        Expr::Integer(_) | Expr::Number(_) | Expr::Arithmetic(..) => Type::Number,
        Expr::Text(_) => Type::Text,
        _ => Type::Condition,
    };
    match wanted {
        _ if found == wanted => Ok(()),
        Type::Condition => Err(fault(at, "expected a condition")),
        Type::Number => Err(fault(at, "expected a number")),
        Type::Text => Err(fault(at, "expected a string")),
    }
}

fn negated_if(negated: bool, expr: Expr) -> Expr {
    if negated { Expr::Not(expr.into()) } else { expr }
}

fn word<'a>(input: &mut &'a str) -> Result<&'a str, EmptyError> {
    let first = one_of(|c: char| c.is_alphabetic() || c == '_' || c == '$');
    let rest = take_while(0.., |c: char| c.is_alphanumeric() || "_$.".contains(c));
    (first, rest).take().parse_next(input)
}

fn decimal<'a>(input: &mut &'a str) -> Result<&'a str, EmptyError> {
    let digits = alt(((digit1, opt(('.', digit0))).void(), ('.', digit1).void()));
    let exponent = (one_of(['e', 'E']), opt(one_of(['+', '-'])), digit1);
    (opt('-'), digits, opt(exponent)).take().parse_next(input)
}

fn comparison(input: &mut &str) -> Result<Comparison, EmptyError> {
    alt((
        alt(("<>", "!=")).value(Comparison::NotEqual),
        "<=".value(Comparison::LessOrEqual),
        ">=".value(Comparison::GreaterOrEqual),
        '<'.value(Comparison::Less),
        '>'.value(Comparison::Greater),
        '='.value(Comparison::Equal),
    ))
    .parse_next(input)
}

struct Input<'a> {
    /// Never starts with white space.
    rest: &'a str,
    depth: usize,
}

impl<'a> Input<'a> {
    fn take<T>(&mut self, mut token: impl Parser<&'a str, T, EmptyError>) -> Option<T> {
        let (rest, found) = token.parse_peek(self.rest).ok()?;
        self.rest = rest.trim_start();
        Some(found)
    }

    fn keyword(&mut self, keyword: &str) -> bool {
        self.take(word.verify(|word: &str| word.eq_ignore_ascii_case(keyword))).is_some()
    }

    fn expect(&mut self, wanted: &'static str) -> Parsed<()> {
        let found = match wanted {
            "(" | ")" => self.take(wanted).is_some(),
            _ => self.keyword(wanted),
        };
        if found { Ok(()) } else { Err(fault(self.rest, format!("expected {wanted}"))) }
    }

    fn typed(&mut self, wanted: Type, rule: fn(&mut Self) -> Parsed) -> Parsed {
        let at = self.rest;
        let expr = rule(self)?;
        require(wanted, &expr, at)?;
        Ok(expr)
    }

    fn nested(&mut self, rule: impl FnOnce(&mut Self) -> Parsed) -> Parsed {
        if self.depth == MAX_SELECTOR_DEPTH {
            return Err(fault(self.rest, format!("it nests over {MAX_SELECTOR_DEPTH} levels")));
        }
        self.depth += 1;
        let expr = rule(self);
        self.depth -= 1;
        expr
    }

    fn any(&mut self) -> Parsed {
        self.conditions("OR", Self::all, Expr::Any)
    }

    fn all(&mut self) -> Parsed {
        self.conditions("AND", Self::not, Expr::All)
    }

    fn conditions(
        &mut self,
        keyword: &str,
        part: fn(&mut Self) -> Parsed,
        join: fn(Vec<Expr>) -> Expr,
    ) -> Parsed {
        let at = self.rest;
        let mut parts = vec![part(self)?];
        while self.keyword(keyword) {
            require(Type::Condition, &parts[0], at)?;
            parts.push(self.typed(Type::Condition, part)?);
        }
        Ok(if parts.len() == 1 { parts.remove(0) } else { join(parts) })
    }

    fn not(&mut self) -> Parsed {
        if !self.keyword("NOT") {
            return self.predicate();
        }
        Ok(Expr::Not(self.nested(|input| input.typed(Type::Condition, Self::not))?.into()))
    }

    fn predicate(&mut self) -> Parsed {
        let at = self.rest;
        let left = self.sum()?;
        if let Some(how) = self.take(comparison) {
            let right = if matches!(how, Comparison::Equal | Comparison::NotEqual) {
                self.sum()?
            } else {
                require(Type::Number, &left, at)?;
                self.typed(Type::Number, Self::sum)?
            };
            return Ok(Expr::Compare([left, right].into(), how));
        }
        if self.keyword("IS") {
            let negated = self.keyword("NOT");
            self.expect("NULL")?;
            return Ok(negated_if(negated, Expr::IsNull(left.into())));
        }
        let negated = self.keyword("NOT");
        let expr = if self.keyword("BETWEEN") {
            require(Type::Number, &left, at)?;
            let low = self.typed(Type::Number, Self::sum)?;
            self.expect("AND")?;
            Expr::Between([left, low, self.typed(Type::Number, Self::sum)?].into())
        } else if self.keyword("IN") {
            self.expect("(")?;
            let mut list = vec![self.signed()?];
            while self.take(',').is_some() {
                list.push(self.signed()?);
            }
            self.expect(")")?;
            Expr::In(left.into(), list)
        } else if self.keyword("LIKE") {
            require(Type::Text, &left, at)?;
            Expr::Like(left.into(), self.like()?)
        } else if negated {
            return Err(fault(self.rest, "expected BETWEEN, IN or LIKE"));
        } else {
            left
        };
        Ok(negated_if(negated, expr))
    }

    fn like(&mut self) -> Parsed<Like> {
        let at = self.rest;
        let pattern = self.quoted('\'')?;
        let mut escape = None;
        if self.keyword("ESCAPE") {
            let at = self.rest;
            let one = self.quoted('\'')?.parse();
            escape = Some(one.map_err(|_| fault(at, "expected one character"))?);
        }
        Like::new(&pattern, escape).ok_or_else(|| fault(at, "the pattern ends in its escape"))
    }

    fn sum(&mut self) -> Parsed {
        self.arithmetic(['+', '-'], |input| input.arithmetic(['*', '/'], Self::signed))
    }

    fn arithmetic(&mut self, signs: [char; 2], part: fn(&mut Self) -> Parsed) -> Parsed {
        let at = self.rest;
        let first = part(self)?;
        let mut rest = Vec::new();
        while let Some(sign) = self.take(one_of(signs)) {
            require(Type::Number, &first, at)?;
            rest.push((sign, self.typed(Type::Number, part)?));
        }
        Ok(if rest.is_empty() { first } else { Expr::Arithmetic(first.into(), rest) })
    }

    fn signed(&mut self) -> Parsed {
        if let Some(number) = self.number() {
            return number;
        }
        let Some(sign) = self.take(one_of(['+', '-'])) else { return self.atom() };
        let operand = self.nested(|input| input.typed(Type::Number, Self::signed))?;
        Ok(Expr::Arithmetic(Expr::Integer(0).into(), vec![(sign, operand)]))
    }

    /// Decimal or hexadecimal, with Java's suffixes.
    fn number(&mut self) -> Option<Parsed> {
        let at = self.rest;
        let suffix = || opt(one_of(['l', 'L', 'f', 'F', 'd', 'D']));
        let hex = preceded(alt(("0x", "0X")), hex_digit1);
        let number = if let Some((digits, _)) = self.take((hex, suffix())) {
            i64::from_str_radix(digits, 16).ok().map(Expr::Integer)
        } else {
            match self.take((decimal, suffix()))? {
                (digits, None | Some('l' | 'L')) if !digits.contains(['.', 'e', 'E']) => {
                    digits.parse().ok().map(Expr::Integer)
                }
                (digits, _) => {
                    digits.parse().ok().filter(|n: &f64| n.is_finite()).map(Expr::Number)
                }
            }
        };
        Some(number.ok_or_else(|| fault(at, "the number is out of range")))
    }

    fn atom(&mut self) -> Parsed {
        let at = self.rest;
        if self.take('(').is_some() {
            let inner = self.nested(Self::any)?;
            self.expect(")")?;
            return Ok(inner);
        }
        if at.starts_with('\'') {
            return self.quoted('\'').map(Expr::Text);
        }
        if at.starts_with('"') {
            return self.quoted('"').map(Expr::Header);
        }
        match self.take(word) {
            Some(word) if word.eq_ignore_ascii_case("TRUE") => Ok(Expr::Flag(true)),
            Some(word) if word.eq_ignore_ascii_case("FALSE") => Ok(Expr::Flag(false)),
            Some(word) if !KEYWORDS.iter().any(|keyword| word.eq_ignore_ascii_case(keyword)) => {
                Ok(Expr::Header(word.to_owned()))
            }
            _ => Err(fault(at, "expected a header's name or a value")),
        }
    }

    /// Text in quotes, in which a doubled quote stands for one.
    fn quoted(&mut self, quote: char) -> Parsed<String> {
        let at = self.rest;
        let mut rest = at.strip_prefix(quote).ok_or_else(|| fault(at, "expected a string"))?;
        let mut text = String::new();
        loop {
            let (part, after) =
                rest.split_once(quote).ok_or_else(|| fault(at, "the quote is not closed"))?;
            text.push_str(part);
            let Some(more) = after.strip_prefix(quote) else {
                self.rest = after.trim_start();
                return Ok(text);
            };
            text.push(quote);
            rest = more;
        }
    }
}
