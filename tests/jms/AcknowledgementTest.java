import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNull;

import java.util.ArrayList;
import java.util.List;
import javax.jms.DeliveryMode;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.Queue;
import javax.jms.Session;
import javax.jms.TransactionRolledBackException;
import org.apache.activemq.ActiveMQSession;
import org.apache.activemq.command.ActiveMQQueue;
import org.junit.ClassRule;
import org.junit.Test;

/** Each way of acknowledging, and what becomes of what is not acknowledged. */
public final class AcknowledgementTest extends Fixture {
    @ClassRule public static final Network NETWORK = new Network(1);

    @Override
    Network network() {
        return NETWORK;
    }

    private static final String AT_ONCE = "jms.redeliveryPolicy.initialRedeliveryDelay=0&jms.redeliveryPolicy.redeliveryDelay=0";

    @Test
    public void eachModeEmptiesAQueueThatIsLongerThanThePrefetch() throws Exception {
        for (int mode = 0; mode <= ActiveMQSession.INDIVIDUAL_ACKNOWLEDGE; mode++) {
            send(session("a"), queue, numbers(40));
            Session session = session("c", mode, "jms.prefetchPolicy.all=6");
            MessageConsumer consumer = session.createConsumer(queue);
            List<Message> got = new ArrayList<>();
            for (String number : numbers(40).split(" ")) {
                got.add(expect(consumer, number));
            }
            for (Message message : got) {
                message.acknowledge();
            }
            if (session.getTransacted()) {
                session.commit();
            }
            awaitStored("queue:" + name, 0);
            session.close();
        }
    }

    @Test
    public void aClosedConsumerGivesBackInOrderAndMarksOnlyWhatItsApplicationSaw() throws Exception {
        send(session("a"), queue, "a b c d");
        Session session = session("c", Session.CLIENT_ACKNOWLEDGE, "");
        MessageConsumer first = session.createConsumer(queue);
        expect(first, "a").acknowledge();
        expect(first, "b");
        first.close();
        MessageConsumer second = session.createConsumer(queue);
        assertEquals(2, expect(second, "b*").getIntProperty("JMSXDeliveryCount"));
        expect(second, "c d");
    }

    @Test
    public void aConsumerForEachMessageSeesThemInOrderAndNoneAsRedelivered() throws Exception {
        send(session("a"), queue, numbers(60));
        Session session = session("c", Session.AUTO_ACKNOWLEDGE, "jms.prefetchPolicy.all=10");
        for (String number : numbers(60).split(" ")) {
            MessageConsumer consumer = session.createConsumer(queue);
            expect(consumer, number);
            consumer.close();
        }
    }

    @Test
    public void recoverRedeliversAndALiveConnectionOutlastsTheAckTimeout() throws Exception {
        Queue hasty = new ActiveMQQueue("hasty." + name);
        send(session("a"), hasty, "a b");
        Session session = session("c", Session.CLIENT_ACKNOWLEDGE, AT_ONCE);
        MessageConsumer consumer = session.createConsumer(hasty);
        expect(consumer, "a b");
        assertNull(session("d").createConsumer(hasty).receive(3_000));
        session.recover();
        expect(consumer, "a* b*").acknowledge();
        awaitStored("queue:hasty." + name, 0);
    }

    @Test
    public void aTransactionIsWholeOrAbsent() throws Exception {
        Queue far = new ActiveMQQueue("far." + name);
        send(session("a"), queue, "in");
        MessageConsumer subscriber = session("a").createConsumer(topic);
        Session session = session("c", Session.SESSION_TRANSACTED, AT_ONCE);
        MessageConsumer consumer = session.createConsumer(queue);
        for (String attempt : List.of("undone", "done")) {
            expect(consumer, attempt.equals("done") ? "in*" : "in");
            send(session, far, attempt);
            session.createProducer(topic).send(session.createTextMessage(attempt), DeliveryMode.NON_PERSISTENT, 4, 0);
            if (attempt.equals("done")) {
                session.commit();
            } else {
                session.rollback();
            }
        }
        assertEquals(0, NETWORK.stored("queue:" + name));
        expect(session("a").createConsumer(far), "done");
        expect(subscriber, "done");
    }

    @Test
    public void aRefusedSendFailsItsCommitAndAcknowledgesNothing() throws Exception {
        send(session("a"), queue, "in");
        Session session = session("c", Session.SESSION_TRANSACTED, AT_ONCE);
        MessageConsumer consumer = session.createConsumer(queue);
        expect(consumer, "in");
        send(session, new ActiveMQQueue("small." + name), "x".repeat(5_000));
        refused(TransactionRolledBackException.class, "maxBytes", session::commit);
        expect(consumer, "in*");
        session.commit();
        assertEquals(0, NETWORK.stored("queue:" + name));
    }

    @Test
    public void theRedeliveryPolicyEndsInADeadLetterAlsoIfEachTryHasANewConsumer() throws Exception {
        for (boolean isKept : List.of(true, false)) {
            send(session("a"), queue, "poison good");
            Session session = session("c", Session.SESSION_TRANSACTED, AT_ONCE + "&jms.redeliveryPolicy.maximumRedeliveries=2");
            MessageConsumer consumer = session.createConsumer(queue);
            for (String word : List.of("poison", "poison*", "poison*")) {
                expect(consumer, word);
                session.rollback();
                if (!isKept) {
                    consumer.close();
                    consumer = session.createConsumer(queue);
                }
            }
            expect(consumer, "good");
            session.commit();
            MessageConsumer letters = session.createConsumer(new ActiveMQQueue("dlq." + name));
            assertEquals("rejected", expect(letters, "poison").getStringProperty("spanmq-dead-reason"));
            session.commit();
            session.close();
        }
    }

    @Test
    public void withPrefetchZeroAMessageWaitsForAReceive() throws Exception {
        MessageConsumer puller = session("c", Session.AUTO_ACKNOWLEDGE, "jms.prefetchPolicy.all=0").createConsumer(queue);
        assertNull(puller.receiveNoWait());
        assertNull(puller.receive(100));
        send(session("a"), queue, "a b c d");
        assertEquals("a", text(puller.receiveNoWait()));
        assertEquals("b", text(puller.receive(1)));
        assertEquals("c", text(puller.receive()));
        expect(session("d").createConsumer(queue), "d");
    }
}
