import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.HexFormat;
import javax.jms.BytesMessage;
import javax.jms.Connection;
import javax.jms.Destination;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.Session;
import javax.jms.TextMessage;
import org.apache.activemq.ActiveMQConnectionFactory;

/**
 * The JMS side of the test across protocols: {@code Peer ADDRESS TOPIC}. It prints what comes to that topic or to
 * its temporary queue. Each line on stdin is a request to a topic, or with {@code -} a reply to the last message.
 */
final class Peer {
    private static volatile Destination replyTo;

    public static void main(String[] args) throws Exception {
        Connection connection = new ActiveMQConnectionFactory("tcp://" + args[0]).createConnection();
        Session sending = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        Session receiving = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        Destination replies = receiving.createTemporaryQueue();
        receiving.createConsumer(replies).setMessageListener(Peer::print);
        receiving.createConsumer(receiving.createTopic(args[1])).setMessageListener(Peer::print);
        connection.start();
        System.out.println("ready");
        BufferedReader lines = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        for (String line; (line = lines.readLine()) != null; ) {
            String[] fields = line.split("\t");
            Message message = message(sending, fields[1].equals("text"), HexFormat.of().parseHex(fields[2]));
            message.setStringProperty("colour", fields[3]);
            message.setJMSCorrelationID(fields[4]);
            message.setJMSReplyTo(replies);
            sending.createProducer(fields[0].equals("-") ? replyTo : sending.createTopic(fields[0])).send(message);
        }
        connection.close();
    }

    private static Message message(Session session, boolean isText, byte[] body) throws JMSException {
        if (isText) {
            return session.createTextMessage(new String(body, UTF_8));
        }
        BytesMessage message = session.createBytesMessage();
        message.writeBytes(body);
        return message;
    }

    private static void print(Message message) {
        try {
            byte[] body;
            if (message instanceof BytesMessage bytes) {
                bytes.readBytes(body = new byte[(int) bytes.getBodyLength()]);
            } else {
                body = ((TextMessage) message).getText().getBytes(UTF_8);
            }
            replyTo = message.getJMSReplyTo();
            System.out.println(String.join("\t", message instanceof TextMessage ? "text" : "bytes",
                    HexFormat.of().formatHex(body), message.getStringProperty("colour"), message.getJMSCorrelationID()));
        } catch (JMSException cause) {
            throw new IllegalStateException(cause);
        }
    }
}
