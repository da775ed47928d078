//! The grammar. It never backtracks past a word, so the first fault is the one to report.

use winnow::{
    Parser,
    combinator::alt,
    error::EmptyError,
    token::{one_of, take_while},
};

use super::{
    dialect::Dialect,
    expr::{Comparison, Expr},
    field::{DELIVERY_MODES, Field},
    like::Like,
    number,
};
use crate::limits::MAX_SELECTOR_DEPTH;

const KEYWORDS: [&str; 9] = ["NOT", "AND", "OR", "BETWEEN", "LIKE", "IN", "IS", "ESCAPE", "NULL"];

pub(super) const CONVERTING: &str = "convert_string_expressions:";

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

/// Also gives a field that it reads and that changes with each delivery.
pub(super) fn selector(text: &str, dialect: Dialect) -> Parsed<(Expr, Option<Field>)> {
    if text.trim().is_empty() {
        return Ok((Expr::Flag(true), None));
    }
    let mut input = Input { rest: skip_blanks(text), depth: 0, dialect, delivery_field: None };
    let expr = input.typed(Type::Condition, Input::any)?;
    if !input.rest.is_empty() {
        return Err(fault(input.rest, "expected an operator or the end"));
    }
    Ok((expr, input.delivery_field))
}

/// Skips white space and `/* comments */`.
fn skip_blanks(mut text: &str) -> &str {
    while let Some((_, rest)) =
        text.trim_start().strip_prefix("/*").and_then(|comment| comment.split_once("*/"))
    {
        text = rest;
    }
    text.trim_start()
}

fn fault(at: &str, why: impl Into<String>) -> Fault {
    Fault { bytes_left: at.len(), why: why.into() }
}

fn require(wanted: Type, expr: &Expr, at: &str) -> Parsed<()> {
    let found = match expr {
        Expr::Header(_) | Expr::Field(_) => wanted,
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

/// Finds the comparisons that are well formed, and that no message could satisfy.
fn check_comparable(one: &Expr, other: &Expr, at: &str) -> Parsed<()> {
    let is_mode = match other {
        Expr::Text(text) => DELIVERY_MODES.contains(&text.as_str()),
        _ => matches!(other, Expr::Header(_) | Expr::Field(_)),
    };
    match (one, other) {
        (Expr::Arithmetic(..), Expr::Text(_)) => {
            Err(fault(at, "arithmetic gives a number, and + does not join strings"))
        }
        (Expr::Field(Field::DeliveryMode), _) if !is_mode => {
            Err(fault(at, "JMSDeliveryMode is 'PERSISTENT' or 'NON_PERSISTENT'"))
        }
        _ => Ok(()),
    }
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
    /// Never starts with white space or a comment.
    rest: &'a str,
    depth: usize,
    dialect: Dialect,
    delivery_field: Option<Field>,
}

impl<'a> Input<'a> {
    fn take<T>(&mut self, mut token: impl Parser<&'a str, T, EmptyError>) -> Option<T> {
        let (rest, found) = token.parse_peek(self.rest).ok()?;
        self.rest = skip_blanks(rest);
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
        if self.take(CONVERTING).is_none() {
            return self.conditions("OR", Self::all, Expr::Any);
        }
        let rest = |input: &mut Self| input.conditions("OR", Self::all, Expr::Any);
        Ok(Expr::Converting(self.typed(Type::Condition, rest)?.into()))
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
            if self.dialect == Dialect::Jms {
                check_comparable(&left, &right, at).and(check_comparable(&right, &left, at))?;
            }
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
            let high = self.typed(Type::Number, Self::sum)?;
            let bound = |how, bound| Expr::Compare([left.clone(), bound].into(), how);
            // JMS defines it so. It is not the negation of BETWEEN: text satisfies neither.
            if negated && self.dialect == Dialect::Jms {
                let outside = [bound(Comparison::Less, low), bound(Comparison::Greater, high)];
                return Ok(Expr::Any(outside.into()));
            }
            Expr::All(vec![
                bound(Comparison::GreaterOrEqual, low),
                bound(Comparison::LessOrEqual, high),
            ])
        } else if self.keyword("IN") {
            self.expect("(")?;
            let mut list = vec![self.signed()?];
            while self.take(',').is_some() {
                list.push(self.signed()?);
            }
            self.expect(")")?;
            if self.dialect == Dialect::Jms {
                list.iter().try_for_each(|item| check_comparable(&left, item, at))?;
            }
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
        self.arithmetic(&['+', '-'], |input| input.arithmetic(&['*', '/', '%'], Self::signed))
    }

    fn arithmetic(&mut self, signs: &[char], part: fn(&mut Self) -> Parsed) -> Parsed {
        let at = self.rest;
        let first = part(self)?;
        let mut rest = Vec::new();
        while let Some(sign) = self.sign(signs)? {
            let at_operand = self.rest;
            let operand = part(self)?;
            for (operand, at) in [(&first, at), (&operand, at_operand)] {
                if sign == '+' && matches!(operand, Expr::Text(_)) {
                    return Err(fault(at, "expected a number: + does not join strings"));
                }
                require(Type::Number, operand, at)?;
            }
            rest.push((sign, operand));
        }
        Ok(if rest.is_empty() { first } else { Expr::Arithmetic(first.into(), rest) })
    }

    /// Takes one of these signs, unless it starts what was meant as a comment.
    fn sign(&mut self, signs: &[char]) -> Parsed<Option<char>> {
        let after_dashes = self.rest.strip_prefix("--").filter(|_| self.dialect == Dialect::Jms);
        if after_dashes.is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit())) {
            return Err(fault(self.rest, "write a comment as /* this */, and two minuses as - -"));
        }
        if self.rest.starts_with("/*") {
            return Err(fault(self.rest, "the comment is not closed"));
        }
        Ok(self.take(one_of(|c| signs.contains(&c))))
    }

    fn signed(&mut self) -> Parsed {
        let at = self.rest;
        if let Some(literal) = self.take(number::literal) {
            return literal.value(self.dialect).map_err(|why| fault(at, why));
        }
        let Some(sign) = self.sign(&['+', '-'])? else { return self.atom() };
        let operand = self.nested(|input| input.typed(Type::Number, Self::signed))?;
        Ok(Expr::Arithmetic(Expr::Integer(0).into(), vec![(sign, operand)]))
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
            return self.quoted('"').map(|name| self.reference(name));
        }
        match self.take(word) {
            Some(word) if word.eq_ignore_ascii_case("TRUE") => Ok(Expr::Flag(true)),
            Some(word) if word.eq_ignore_ascii_case("FALSE") => Ok(Expr::Flag(false)),
            Some(word) if !KEYWORDS.iter().any(|keyword| word.eq_ignore_ascii_case(keyword)) => {
                self.identifier(word).map_err(|why| fault(at, why))
            }
            _ => Err(fault(at, "expected a header's name or a value")),
        }
    }

    /// A name without quotes. One that looks like a JMS field and is none would never match.
    fn identifier(&mut self, name: &str) -> Result<Expr, String> {
        let is = |word: &str| name.eq_ignore_ascii_case(word);
        if self.rest.starts_with('(') {
            let hint = if is("REGEX") { "; use LIKE" } else { "" };
            return Err(format!("a selector has no functions, so no {name}(){hint}"));
        }
        if self.rest.starts_with('\'') && (is("XPATH") || is("XQUERY")) {
            return Err(format!("{name} is not supported: a selector cannot read the body"));
        }
        let expr = self.reference(name.to_owned());
        let is_reserved = name.starts_with("JMS") && !name.starts_with("JMS_");
        if is_reserved && matches!(expr, Expr::Header(_)) && self.dialect == Dialect::Jms {
            return Err(match Field::all(self.dialect).iter().find(|field| is(field.name())) {
                Some(field) => format!("names are case-sensitive: write {}", field.name()),
                None => format!(
                    "spanmq has no field {name}; for a header of that name, use double quotes"
                ),
            });
        }
        Ok(expr)
    }

    fn reference(&mut self, name: String) -> Expr {
        let Some(&field) = Field::all(self.dialect).iter().find(|it| it.name() == name) else {
            return Expr::Header(name);
        };
        if matches!(field, Field::Redelivered | Field::DeliveryCount) {
            self.delivery_field = Some(field);
        }
        Expr::Field(field)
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
                self.rest = skip_blanks(after);
                return Ok(text);
            };
            text.push(quote);
            rest = more;
        }
    }
}
